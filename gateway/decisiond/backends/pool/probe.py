"""Real decisions that show whether a worker is fit to answer. A model can load and still say the same to everything."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from decisiond.config.schema import KnownAnswer
from decisiond.decisions import DecisionRequest
from decisiond.questions import Noul
from decisiond_worker.protocol.types import Media, Question

# No tenant's name is empty, so probes share no cache with callers.
PROBE_TENANT = ""

_STATES = ("Fire is hot.", "Snow is hot!", "Hello")
# With no instructions, since one family takes none.
_QUESTION = Noul(type="noul").to_question()
_WHITE_PIXEL = struct.pack("<2sI4xIIiiHH24x", b"BM", 58, 54, 40, 1, 1, 1, 24) + b"\xff\xff\xff\0"
_PICTURE = Media("image", "image/bmp", _WHITE_PIXEL, digest=b"probe", location=())
_LEAST_DIFFERENCE = 1e-4


@dataclass(frozen=True)
class Probe:
    known_answers: Sequence[KnownAnswer]

    def requests(self, required_images: int) -> list[DecisionRequest]:
        media = (_PICTURE,) * required_images
        return [
            *(_request(state, _QUESTION, media) for state in _STATES),
            *(_request(known.state, known.question.to_question(), media) for known in self.known_answers),
        ]

    def fault(self, results: Sequence[Sequence[float]]) -> str | None:
        """`results` holds the probabilities that each of `requests()` got."""
        firsts = [probabilities[0] for probabilities in results[: len(_STATES)]]
        if max(firsts) - min(firsts) < _LEAST_DIFFERENCE:
            return f"the model answers {firsts[0]:.4f} whatever the input, so its file is probably damaged"
        for number, (known, probabilities) in enumerate(zip(self.known_answers, results[len(_STATES) :], strict=True)):
            probability = probabilities[list(known.question.options()).index(known.expected_key)]
            if probability < known.min_probability:
                return (
                    f"known_answers[{number}] gave the expected answer a probability of {probability:.3f}, "
                    f"and needs {known.min_probability}"
                )
        return None


def _request(state: object, question: Question, media: tuple[Media, ...]) -> DecisionRequest:
    return DecisionRequest("probe", PROBE_TENANT, msgspec.json.encode(state), ("probe",), (question,), media=media)
