"""Feeds our parsers damaged copies of good input. Each may accept it or refuse it in its own way, and nothing else."""

import argparse
import base64
import copy
import json
import random
import sys
import time
import traceback

import msgspec

from decisiond.api import relay, schema_decision
from decisiond.api.batch_request import parse_batch
from decisiond.api.bodies import parse_json
from decisiond.api.encodings import expanded, zstd
from decisiond.api.multipart import split_multipart
from decisiond.api.systemone import parse_request
from decisiond.backends.hosted.replies import Declined, Malformed, classify, hold_s, read_reply
from decisiond.backends.relay.messages import Asked
from decisiond.backends.relay.prefix import prefix_key
from decisiond.commands.batch.csv_layout import UnclearLayout, find_layout
from decisiond.config.document import read_document
from decisiond.config.loading import _validate
from decisiond.errors import InvalidRequest
from decisiond.welcome import DEMO_REQUEST, DEMO_SCHEMA_REQUEST
from decisiond_worker.multimodal import InvalidMediaError, decode_audio, decode_image
from decisiond_worker.structured_output.generation import decode_generated_text
from tests.models.cache import REPOSITORY
from tests.pictures import blocks, clip, saved
from tests.stand_in import answer

ODD_VALUES = [None, True, -1, 0, 0.5, 1e308, 10**30, "", " ", "\0", "type", "data:;base64,", [], {}, [[]], {"type": []}]
ODD_BYTES = [
    b"\0",
    b"\xff\xff\xff\xff",
    b'"',
    b"\r\n",
    b"\\",
    b"\\u",
    b": ",
    b"- ",
    b"*a",
    b"&a ",
    b"!!",
    b";",
    b"{",
    b"9" * 30,
]
BODY = json.loads(DEMO_REQUEST)
PICTURE = base64.b64encode(saved(blocks(0, 32, 32))).decode()
WITH_MEDIA = BODY | {
    "state": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}, "PIC"],
    "assets": {"PIC": {"type": "image", "data_base64": PICTURE}},
    "files": [{"content_type": "image/png", "base64": PICTURE}],
}
NUMBERS = {
    "properties": {"n": {"$ref": "#/$defs/N"}},
    "$defs": {"N": {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.5}},
}
REQUEST = parse_request("", "", copy.deepcopy(BODY)).request
REPLY = {"answers": {name: answer("", name, each) for name, each in BODY["questions"].items()}, "usage": {"cost": 1}}


def damaged_bytes(rng, good):
    data = bytearray(good)
    for _ in range(rng.randint(1, 4)):
        # Headers are at the start.
        start = int(len(data) * rng.random() ** 2)
        copied = data[(at := rng.randrange(len(data) + 1)) : at + 20]
        data[start : start + rng.choice([0, 1, 1, 4, 50])] = rng.choice(
            [b"", rng.randbytes(1), copied, rng.choice(ODD_BYTES)]
        )
    return bytes(data)


def damaged_value(rng, value):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    changed, key = copy.copy(value), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del changed[key]
    else:
        changed[key] = damaged_value(rng, value[key])
    return changed


def read_config(data):
    if (document := read_document(data)).content is not None:
        _validate(document, REPOSITORY)


def read_providers_reply(data):
    classify(400, data)
    hold_s(dict.fromkeys(["Retry-After", "x-ratelimit-reset-tokens"], data[:40].decode("latin-1")), is_overloaded=True)
    read_reply(data, REQUEST, 1e-6)


def endpoint(parse):
    return lambda data: parse("", "", parse_json(data), {})


def parsers():
    """Each with its good inputs, and the errors by which it refuses."""
    part = b'--b\r\nContent-Disposition: form-data; name="request"\r\n\r\n{}\r\n--b--\r\n'
    sheet = b'Tickets\r\n\r\nid;text\r\n1;"late,\nagain"\r\n2;fine\r\n'
    schema = json.loads(DEMO_SCHEMA_REQUEST)
    pictures = [saved(blocks(0, 64, 32), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP")]
    clips = [clip(0.2, kind=kind) for kind in ("WAV", "MP3", "OGG", "FLAC")]
    return {
        "systemone": (
            lambda data: prefix_key(endpoint(parse_request)(data).request),
            [BODY, WITH_MEDIA],
            InvalidRequest,
        ),
        "batch": (
            endpoint(parse_batch),
            [{"states": WITH_MEDIA["state"], "questions": BODY["questions"]}],
            InvalidRequest,
        ),
        "schema": (endpoint(schema_decision._parse), [schema, schema | {"schema": NUMBERS}], InvalidRequest),
        "multipart": (lambda data: split_multipart("multipart/form-data; boundary=b", data), [part], InvalidRequest),
        "zstd": (lambda data: expanded(data, "zstd", 10_000), [zstd.compress(DEMO_REQUEST.encode())], InvalidRequest),
        "relay": (relay._read, [msgspec.msgpack.encode(Asked("m", REQUEST, 1))], InvalidRequest),
        "provider": (read_providers_reply, [REPLY], (Malformed, Declined)),
        "config": (read_config, [file.read_bytes() for file in sorted(REPOSITORY.glob("config/*.yaml"))], ()),
        "csv": (lambda data: find_layout(data.decode("latin-1").splitlines(True), None, None), [sheet], UnclearLayout),
        "picture": (decode_image, pictures, InvalidMediaError),
        "clip": (lambda data: decode_audio(data, 16_000), clips, InvalidMediaError),
        "generated": (
            lambda data: decode_generated_text(data, False, True).encode(),
            [json.dumps('é😀 "q" \\').encode()],
            (),
        ),
    }


def faults(parser, seeds):
    parse, good_inputs, refusals = parser
    for seed in seeds:
        rng = random.Random(seed)
        data = rng.choice(good_inputs)
        if isinstance(data, bytes):
            data = damaged_bytes(rng, data)
        elif rng.random() < 0.7:
            data = json.dumps(damaged_value(rng, data)).encode()
        else:
            data = damaged_bytes(rng, json.dumps(data).encode())
        try:
            parse(data)
        except refusals:
            pass
        except Exception as error:
            yield f"seed {seed}: {error!r:.200} in {traceback.extract_tb(error.__traceback__)[-1]}"


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--seconds", type=float, default=10, help="for each parser")
    seconds, found = arguments.parse_args().seconds, []
    for name, parser in parsers().items():
        first = last = random.randrange(10**9)
        deadline, before = time.monotonic() + seconds, len(found)
        while time.monotonic() < deadline:
            found += (f"{name}, {fault}" for fault in faults(parser, range(last, last + 100)))
            last += 100
        print(f"{name}: {last - first} inputs, {len(found) - before} faults", flush=True)
    sys.exit("\n".join({fault.rpartition(" in ")[2]: fault for fault in found}.values()) or None)


if __name__ == "__main__":
    main()
