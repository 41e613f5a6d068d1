"""What a source's name means, and which of a repository's files it asks for. No I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from decisiond.errors import StartupError

DEMO_SOURCE = "demo"
SMOLLM2_SOURCE = "smollm2"
DEMO_SOURCES = (DEMO_SOURCE, SMOLLM2_SOURCE)
NO_PROJECTOR = "none"
DEFAULT_QUANT = "Q8_0"
SOURCE_FORMS = f"a GGUF file's path, a hub repository as owner/repo[:quant], {DEMO_SOURCE} or {SMOLLM2_SOURCE}"

_HUB_SOURCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)
_PROJECTOR_QUANTS = ("Q8_0", "F16", "BF16", "F32")
_QUANT = re.compile(r"(?<![a-z0-9])(?:I?Q\d\w*|B?F16|F32)(?!\w)", re.IGNORECASE)
_SPLIT_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class HubSource:
    repository: str
    quant: str | None


def looks_like_file(source: str) -> bool:
    return source.lower().endswith(".gguf") or source.startswith(("/", ".", "~"))


def parse_hub_source(source: str) -> HubSource | None:
    match = _HUB_SOURCE.fullmatch(source)
    return HubSource(match[1], match[2]) if match and not looks_like_file(source) else None


def default_model_name(source: str) -> str:
    if hub := parse_hub_source(source):
        return re.sub(r"(?i)-GGUF$", "", hub.repository.partition("/")[2])
    return PurePosixPath(source).stem


def all_parts(name: str) -> list[str]:
    """The files that make up one model, in order: several if it is split."""
    match = _SPLIT_PART.fullmatch(name)
    if not match:
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, max(int(count), 1) + 1)]


def model_files(names: Iterable[str], quant: str | None = None) -> list[str]:
    """One name for each model among `names`, or for each with this quant. A split model goes by its first part."""
    ggufs = [name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower()]
    return sorted({all_parts(name)[0] for name in ggufs if not quant or _has_quant(name, quant)})


def _has_quant(name: str, quant: str) -> bool:
    # An underscore may come before a quant (model_q8_0), but one after it makes another quant (Q4_K_M).
    return re.search(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)", name, re.IGNORECASE) is not None


def choose_file(source: HubSource, names: Iterable[str]) -> str:
    """`names` must be the repository's whole listing, since a part of it may have an "only" model that is not."""
    repository, quant = source.repository, source.quant
    models = model_files(names)
    if not models:
        raise StartupError(f"{repository} has no GGUF model; name a repository that has (often {repository}-GGUF)")
    matches = models if quant is None and len(models) == 1 else model_files(models, quant or DEFAULT_QUANT)
    if len(matches) == 1:
        return matches[0]
    raise StartupError(
        f"{repository} has {len(matches) or 'no'} {quant or DEFAULT_QUANT} models; "
        f"write {repository}:QUANT with a part of the name that picks one of {', '.join(matches or models)}"
    )


def projector_names(model: str) -> tuple[str, str]:
    """The names that pair a projector with the model file of this name."""
    return f"{PurePosixPath(model).stem}.mmproj.gguf", f"mmproj-{model}"


def choose_projector(repository: str, model: str, names: Iterable[str]) -> str | None:
    """The projector among `names` for the file named `model`."""
    projectors = sorted(name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower())
    # A repository may hold several models, each with projectors that are named after it.
    title = _QUANT.split(model)[0].removesuffix(".gguf").lower()
    projectors = [name for name in projectors if title in name.lower()] or projectors
    paired = [name for name in projectors if PurePosixPath(name).name in projector_names(model)]
    quants = (*_QUANT.findall(model), *_PROJECTOR_QUANTS)
    by_quant = ([name for name in projectors if _has_quant(name, quant)] for quant in quants)
    best = paired or next(filter(None, by_quant), projectors)
    if len(best) > 1:
        raise StartupError(
            f"{repository} has several projectors for {model} ({', '.join(best)}); "
            "download one, and name its file as `projector`"
        )
    return best[0] if best else None
