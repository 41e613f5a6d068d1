"""The file of questions: the `questions` object of a request."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from decisiond.api.batch_request import BatchBody
from decisiond.api.bodies import parse_json
from decisiond.errors import InvalidRequest, StartupError
from decisiond.questions import AnyWireQuestion, validated


@dataclass(frozen=True)
class Questions:
    json: bytes
    by_id: dict[str, AnyWireQuestion]


def read_questions(path: Path) -> Questions:
    try:
        written = parse_json(path.read_bytes())
        by_id = validated(BatchBody, {"states": [], "questions": written}).questions
    except InvalidRequest as error:
        faults = [": ".join(map(str, (path, *fault.location[1:], fault.message))) for fault in error.faults]
        example = 'The file holds questions by id, as in {"late": {"type": "noul", "instructions": "Is it late?"}}'
        raise StartupError("\n".join([*faults, example])) from None
    return Questions(msgspec.json.encode(written), by_id)
