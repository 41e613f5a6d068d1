"""What each provider takes and charges, by its documentation. A model's configuration may override the last three."""

import sys
from dataclasses import dataclass, replace

from decisiond.config.schema import HostedConfig, Provider
from decisiond_worker.protocol.types import MediaKind


@dataclass(frozen=True)
class Rules:
    base_url: str = ""
    fall_back_after_s: float = 5.0
    """Under the 10 s after which the official SDKs hang up."""
    questions_in_a_call: int = sys.maxsize
    max_options: int = sys.maxsize
    max_levels: int = sys.maxsize
    max_body_bytes: int = sys.maxsize
    max_question_bytes: int = sys.maxsize
    """The text of the state and one question."""
    max_items_of_a_kind: int = sys.maxsize
    content_types: tuple[str, ...] | None = None
    media: tuple[MediaKind, ...] = ()
    question_types: tuple[str, ...] = ()
    usd_per_million_tokens: float | None = None


_RULES: dict[Provider, Rules] = {
    "liquid": Rules(
        base_url="https://api.liquid.ai/decisions",
        questions_in_a_call=128,
        max_options=255,
        max_levels=10,
        max_body_bytes=4_500_000 - 1,
        max_question_bytes=250_000,
        max_items_of_a_kind=8,
        content_types=("image/jpeg", "image/png", "image/webp", "audio/wav"),
        media=("image", "audio"),
        question_types=("box", "boxes", "text", "number", "date", "spans", "multiple"),
    ),
    "typesafe": Rules(
        base_url="https://api.typesafe.ai",
        max_options=255,
        max_levels=10,
        max_body_bytes=32 * 2**20,
        content_types=("image/jpeg", "image/png"),
        media=("image",),
        question_types=("box",),
        usd_per_million_tokens=0.042,
    ),
    # Some servers ignore media that they cannot read, so none is sent unless the configuration vouches for it.
    "systemone": Rules(fall_back_after_s=30.0),
    "decisiond": Rules(fall_back_after_s=30.0),
}
_LIQUID_PRICES = {
    **dict.fromkeys(("d1", "d1.1", "d1.2", "d1:latest"), 0.02),
    **dict.fromkeys(("d1-ultra", "d1.2-ultra", "d1-ultra:latest"), 0.042),
}


def rules_of(model: HostedConfig) -> Rules:
    rules = _RULES[model.provider]
    if model.provider == "liquid":
        rules = replace(rules, usd_per_million_tokens=_LIQUID_PRICES.get(model.model or ""))
        if model.model in ("d1", "d1.1", "d1-ultra"):
            rules = replace(rules, media=("image",), question_types=())
    if model.provider == "typesafe" and model.model == "jev-1.13.0":
        rules = replace(rules, media=(), question_types=())
    if model.input_modalities is not None:
        rules = replace(rules, media=tuple(kind for kind in model.input_modalities if kind != "text"))
    if model.question_types is not None:
        rules = replace(rules, question_types=tuple(model.question_types))
    if model.usd_per_million_tokens is not None:
        rules = replace(rules, usd_per_million_tokens=model.usd_per_million_tokens)
    return replace(
        rules,
        base_url=model.base_url or rules.base_url,
        fall_back_after_s=model.fall_back_after_s or rules.fall_back_after_s,
    )
