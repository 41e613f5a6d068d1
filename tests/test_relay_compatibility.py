"""`/relay/1` messages recorded from 0.1.0. Every field has a non-default value, so any renamed field fails."""

from pathlib import Path

import msgspec
import pytest

from decisiond.backends.relay.messages import Asked, Refusal, refusal_body
from decisiond.decisions import Decision

RECORDED_DIRECTORY = Path(__file__).with_name("recorded") / "0.1.0"


@pytest.mark.parametrize(
    ("file_name", "codec", "message_type"),
    [("relay_request.msgpack", msgspec.msgpack, Asked), ("relay_response.json", msgspec.json, Decision)],
)
def test_a_recorded_message_is_decoded_and_encoded_unchanged(file_name, codec, message_type):
    recorded = (RECORDED_DIRECTORY / file_name).read_bytes()
    assert codec.encode(codec.decode(recorded, type=message_type)) == recorded


@pytest.mark.parametrize("recorded", (RECORDED_DIRECTORY / "relay_errors.jsonl").read_bytes().splitlines())
def test_a_recorded_error_is_decoded_and_encoded_unchanged(recorded):
    _, body = msgspec.json.decode(recorded, type=tuple[int, Refusal])
    assert msgspec.json.encode(refusal_body(body.as_error())) == recorded
