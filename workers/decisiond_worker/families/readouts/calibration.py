"""Calibration with the temperatures and score offsets in a decision model's metadata."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from decisiond_worker.errors import ModelError
from decisiond_worker.protocol.types import QuestionType


class Calibration:
    def __init__(self, metadata: Mapping[str, str], get_bucket: Callable[[int], str]) -> None:
        self._get_bucket = get_bucket
        decision_key = f"{metadata['general.architecture']}.decision"
        self._temperatures = _read_floats(metadata, f"{decision_key}.temperature.")
        self._score_offsets = _read_floats(metadata, f"{decision_key}.score_bias.")
        for name, temperature in self._temperatures.items():
            if not 0 < temperature < math.inf:
                raise ModelError(f"the file's temperature for {name!r} is {temperature}, and must be positive")
        # The family's option limit bounds the number of keys.
        self._get_temperature = cache(self._select_temperature)

    def apply(
        self,
        question_type: QuestionType,
        num_options: int,
        logits: Sequence[float],
        *,
        has_media: bool,
        by_type: bool = True,
    ) -> Sequence[float]:
        if question_type == "score" and self._score_offsets:
            offsets = (self._score_offsets.get(f"{num_options}.{level}", 0.0) for level in range(num_options))
            logits = [logit + offset for logit, offset in zip(logits, offsets, strict=True)]
        temperature = self._get_temperature(question_type, num_options, has_media, by_type)
        return logits if temperature == 1 else [logit / temperature for logit in logits]

    def _select_temperature(
        self, question_type: QuestionType, num_options: int, has_media: bool, by_type: bool
    ) -> float:
        names = ["image"] * has_media + [f"{question_type}.{self._get_bucket(num_options)}", question_type] * by_type
        return next(filter(None, map(self._temperatures.get, names)), 1.0)


def _read_floats(metadata: Mapping[str, str], prefix: str) -> dict[str, float]:
    return {key.removeprefix(prefix): float(value) for key, value in metadata.items() if key.startswith(prefix)}
