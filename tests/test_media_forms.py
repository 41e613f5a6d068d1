"""Every form in which clients send media becomes the same request."""

import asyncio
import base64
import hashlib
import json
import random
import subprocess
import sys
from compression import zstd
from datetime import date

import pytest
from aiohttp.test_utils import TestClient, TestServer
from typesafe_sdk import Image, Noul, TypeSafeClient

from decisiond import limits
from decisiond.api.app import Api
from decisiond.api.media import media_from_bytes
from decisiond.api.multipart import split_multipart
from decisiond.api.systemone import parse_request
from decisiond.backends.base import Listing
from decisiond.config.schema import Config
from decisiond.decisions import Decision, Usage
from decisiond.deployment import Deployment
from decisiond.errors import InvalidRequest
from decisiond.routing.cache import AnswerCache
from decisiond.tenants.keys import Keys
from decisiond.tenants.store import Store
from decisiond_worker.protocol.types import Answer

# The edge reads only a file's signature.
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
JPEG = b"\xff\xd8\xff\xe0" + bytes(range(256))
WAV = b"RIFF\0\0\0\0WAVEfmt " + bytes(64)
NOUL = {"type": "noul", "instructions": "Late?"}
TEXT = {"type": "text", "text": "hi"}
MULTIPART = "multipart/form-data; boundary=b"


def b64(data):
    return base64.b64encode(data).decode()


def url(data):
    return f"data:image/gif;base64,{b64(data)}"


def image_part(data):
    return {"type": "image_url", "image_url": {"url": url(data), "detail": "low"}}


def assets(**files):
    return {name: {"type": "image", "format": "png", "data_base64": b64(data)} for name, data in files.items()}


def body(state="hi", question=NOUL, **fields):
    return {"state": state, "questions": {"q": question}, **fields}


def parse(fields):
    return parse_request("id", "tenant", json.loads(json.dumps(fields))).request


def multipart(*parts):
    head = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    return b"".join(head.format(name).encode() + data + b"\r\n" for name, data in parts) + b"--b--\r\n"


REQUEST_PART = ("request", json.dumps(body("A", assets={"A": {"type": "image", "part": "a"}})).encode())


class Recorder:
    name, is_usable, is_local, is_remote = "recorder", True, True, False

    def __init__(self):
        self.requests = []

    def listing(self):
        return Listing("", date(2026, 1, 1), ("image", "audio"))

    async def decide(self, request, terms):
        self.requests.append(request)
        return Decision(self.name, [Answer((0.5, 0.5), 1, 1)] * len(request.questions), Usage())


@pytest.fixture
def backend():
    return Recorder()


@pytest.fixture
async def client(backend):
    config = Config(models={backend.name: {"source": "demo"}}, answer_cache={"max_bytes": 0})
    deployment = Deployment(
        config, Keys({}), {backend.name: backend}, AnswerCache(config.answer_cache), Store(config.store, None)
    )
    api = Api(lambda: deployment)
    async with TestClient(TestServer(api.application())) as client:
        yield client


@pytest.mark.parametrize("field", ["files", "images", "media", "audio"])
@pytest.mark.parametrize(
    "item",
    [
        url(PNG),
        b64(PNG),
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode(),
        {"content_type": "image/jpeg", "base64": b64(PNG)},
        {"type": "audio", "data": url(PNG)},
    ],
    ids=["data URL", "raw", "wrapped", "URL-safe", "object", "Liquid"],
)
def test_a_listed_item_is_what_its_bytes_say(field, item):
    request = parse(body(**{field: [item]}))
    (media,) = request.media
    assert (media.kind, media.content_type, media.data, media.location) == ("image", "image/png", PNG, (field, 0))
    assert (media.digest, request.state) == (hashlib.sha256(PNG).digest(), b'"hi"')


@pytest.mark.parametrize("start", [b"ID3", b"\xff\xfb", b"\xff\xfa", b"\xff\xe3", b"fLaC", b"OggS", WAV])
def test_clips_are_known_by_their_bytes(start):
    assert parse(body(files=[b64(start + bytes(50))])).media[0].kind == "audio"


@pytest.mark.parametrize(
    ("part", "data"),
    [
        (image_part(PNG), PNG),
        ({"type": "image_url", "image_url": url(PNG)}, PNG),
        ({"type": "input_image", "image_url": url(PNG)}, PNG),
        ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(PNG)}}, PNG),
        ({"type": "image", "data": base64.encodebytes(PNG).decode()}, PNG),
        ({"content_type": "image/png", "base64": b64(PNG)}, PNG),
        ({"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}}, WAV),
        ({"type": "audio", "data": b64(WAV)}, WAV),
    ],
    ids=range(8),
)
@pytest.mark.parametrize(
    ("around", "path"),
    [
        (lambda parts: parts, ()),
        (lambda parts: [{"role": "user", "content": parts}], (0, "content")),
        (lambda parts: {"messages": [{"role": "user", "content": parts}]}, ("messages", 0, "content")),
    ],
    ids=["array", "chat", "messages"],
)
def test_a_part_leaves_its_array(part, data, around, path):
    request = parse(body(around([TEXT, part])))
    assert json.loads(request.state) == around([TEXT])
    assert [(item.data, item.location) for item in request.media] == [(data, ("state", *path, 1))]


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("PIC", None),
        (" PIC\n", None),
        (["PIC"], []),
        (["a", "PIC"], ["a"]),
        ("PIC\n a ", "a "),
        (" a PIC\n", " a"),
        ("PIC a PIC b", "a [image 1] b"),
        (["PIC a"], ["[image 1] a"]),
        ({"photo": "PIC"}, {"photo": "[image 1]"}),
    ],
)
def test_a_lone_placeholder(state, expected):
    request = parse(body(state, assets=assets(PIC=PNG)))
    assert json.loads(request.state) == expected
    assert [(item.data, item.location) for item in request.media] == [(PNG, ("assets", "PIC"))]


def test_an_edge_placeholder_stays_when_a_question_has_media_too():
    request = parse(body("PIC a", NOUL | {"instructions": "PIC2?"}, assets=assets(PIC2=JPEG, PIC=PNG)))
    assert (request.state, request.questions[0].instructions) == (b'"[image 1] a"', b'"[image 2]?"')
    assert [item.data for item in request.media] == [PNG, JPEG]


def test_items_are_ordered_and_numbered_by_kind():
    files = [(WAV if index in (3, 5) else PNG) + bytes([index]) for index in range(9)]
    question = {"type": "score", "criteria": [url(files[8]), "B"], "instructions": ["Like", image_part(files[7])]}
    state = {"x": image_part(files[4]), "y": url(files[5]), "z": "see B"}
    listed = {name: [url(files[index])] for name, index in {"audio": 3, "media": 2, "images": 1, "files": 0}.items()}
    request = parse(body(state, question, assets=assets(B=files[6]), **listed))
    assert [item.data for item in request.media] == files
    assert json.loads(request.state) == {"x": "[image 4]", "y": "[audio 2]", "z": "see [image 5]"}
    assert request.questions[0].instructions == b'["Like","[image 6]"]'
    assert request.questions[0].descriptions == (b'"[image 7]"', b'"[image 5]"')
    assert request.media[-1].location == ("questions", "q", "criteria", 0)


def test_spoken_questions_stay_with_their_questions():
    spoken = {"type": "noul", "instructions": {"type": "audio", "data": b64(WAV)}}
    request = parse({"state": "hi", "questions": dict.fromkeys(map(str, range(20)), spoken), "files": [url(PNG)] * 16})
    assert len(request.media) == 16
    assert {(question.instructions, question.speech.data) for question in request.questions} == {(b"null", WAV)}
    assert request.questions[3].speech.location == ("questions", "3", "instructions")


def test_media_is_not_counted_as_text():
    assert parse(body([image_part(PNG + bytes(limits.MAX_TEXT_BYTES))])).text_size < 100


@pytest.mark.parametrize(
    ("fields", "location", "words"),
    [
        (body(images=[url(PNG), "not base64!"]), ("images", 1), "not valid base64"),
        (body({"a": "data:image/png;base64,é"}), ("state", "a"), "not valid base64"),
        (body(images=[""]), ("images", 0), "empty"),
        (body(images=[7]), ("images", 0), "holds no file"),
        (body(images=["https://example.invalid/a.png"]), ("images", 0), "never fetched"),
        (body([{"type": "image", "source": {"type": "url", "url": "file:a.png"}}]), ("state", 0), "never fetched"),
        (body(videos=[url(PNG)]), ("videos",), "Video"),
        (body([{"type": "video_url", "video_url": {"url": url(PNG)}}]), ("state", 0), "Video"),
        (body(files=[url(b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom")]), ("files", 0), "video/mp4"),
        (body(files=[url(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")]), ("files", 0), "image/heic"),
        (body([{"type": "input_file", "file_data": url(b"%PDF-1.7")}]), ("state", 0), "application/pdf"),
        (body(files=[url(b"plain words")]), ("files", 0), "no known type"),
        (body({"a": [{"type": "input_audio"}]}), ("state", "a", 0), "holds no file"),
        (body({url(PNG): 1}), ("state",), "key is a data URL"),
        (body("x", {"type": "choice", "criteria": {url(PNG): None}}), ("questions", "q", "criteria"), "key is a"),
        (body(assets=assets(PIC=PNG)), ("assets", "PIC"), "No text uses"),
        (body("A", assets={"A": {"type": "image", "part": "a"}}), ("assets", "A"), "part is missing"),
        (body(assets={"": url(PNG)}), ("assets",), "blank"),
        (body(assets=[url(PNG)]), ("assets",), "dictionary"),
        (body([image_part(PNG)], files=[url(PNG)] * 16), ("state", 0), "16 images and clips"),
        (body("A" * (limits.MAX_TEXT_BYTES + 1), assets=assets(A=PNG)), (), "4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_item_and_the_cause(fields, location, words):
    with pytest.raises(InvalidRequest, match=words) as caught:
        parse(fields)
    assert caught.value.faults[0].location == location


@pytest.mark.parametrize("compression", ["zstd", False])
async def test_the_official_sdk(client, backend, compression):
    large = PNG + random.Random(0).randbytes(200_000)

    def ask():
        with TypeSafeClient(api_key="k", base_url=str(client.make_url("")), compression=compression) as sdk:
            question = Noul(instructions="Like OTHER?")
            return sdk.system_one([Image(large), "hi"], {"q": question}, assets={"OTHER": Image(JPEG)})

    assert (await asyncio.to_thread(ask)).answers["q"].noul == 0.5
    (request,) = backend.requests
    assert [item.data for item in request.media] == [large, JPEG]
    assert (request.state, request.questions[0].instructions) == (b'["hi"]', b'"Like [image 2]?"')


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (multipart(REQUEST_PART), "part is missing"),
        (multipart(REQUEST_PART, ("a", PNG), ("b", PNG)), "No asset names the part 'b'"),
        (multipart(REQUEST_PART, ("a", PNG), ("a", PNG)), "name of its own"),
        (multipart(REQUEST_PART, *((index, PNG) for index in range(17))), "16 images"),
        (multipart(REQUEST_PART, ("a", PNG))[:-20], "cut short"),
        (multipart(("a", PNG)), "part named `request`"),
        (multipart(("request", b"{")), "not valid JSON"),
        (b"\n" * 5000, "boundary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_faulty_multipart_body_is_explained(client, data, words):
    reply = await client.post("/v1/systemone", data=data, headers={"Content-Type": MULTIPART})
    assert reply.status == 422
    assert words in (await reply.json())["detail"][0]["msg"]


async def test_a_multipart_body_is_limited_by_what_it_expands_to(client):
    headers = {"Content-Type": MULTIPART, "Content-Encoding": "zstd"}
    for padding, status in [(limits.MAX_TEXT_BYTES, 200), (limits.MAX_BODY_BYTES, 413)]:
        data = zstd.compress(multipart(REQUEST_PART, ("a", PNG + bytes(padding))))
        assert (await client.post("/v1/systemone", data=data, headers=headers)).status == status


@pytest.mark.filterwarnings("ignore::aiohttp.BadContentDispositionHeader", "ignore::aiohttp.BadContentDispositionParam")
def test_a_damaged_multipart_body_is_the_callers_fault():
    chance, whole, refusals = random.Random(0), multipart(REQUEST_PART, ("a", PNG[:20])), 0
    for _ in range(500):
        start = chance.randrange(len(whole))
        damaged = whole[:start] + chance.randbytes(chance.randrange(3)) + whole[start + chance.choice([1, 9, 999]) :]
        try:
            for data in split_multipart(MULTIPART, damaged)[1].values():
                assert media_from_bytes(data, ()).data in damaged
        except InvalidRequest:
            refusals += 1
    assert refusals


async def test_the_listing_shows_what_a_model_takes(client):
    (entry,) = (await (await client.get("/v1/models")).json())["models"]
    assert entry["input_modalities"] == ["text", "image", "audio"]


def test_the_edge_loads_no_decoder():
    script = "import sys, decisiond.api.app; print({'numpy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("state", "left"),
    [
        ({"role": "user", "images": [b64(PNG)]}, {"role": "user", "images": []}),
        ({"inline_data": {"data": b64(PNG)}}, {"inline_data": {"data": "[image 1]"}}),
        (f"{url(PNG)} wet and torn", "[image 1] wet and torn"),
        (f"{url(PNG)}\nwet", "[image 1]\nwet"),
        (f"see data:application/octet-stream;name=a.png;base64,{b64(PNG)} ok", "see [image 1] ok"),
        (f"see data:image/png;base64,{base64.encodebytes(PNG).decode()}ok", "see [image 1]\nok"),
        (
            {"type": "document", "text": "wet", "image": url(PNG)},
            {"type": "document", "text": "wet", "image": "[image 1]"},
        ),
        (f"see ![]({url(PNG)}) here", "see ![]([image 1]) here"),
    ],
)
def test_base64_outside_a_typed_part_is_not_prose_either(state, left):
    request = parse(body(state))
    assert (json.loads(request.state), [item.data for item in request.media]) == (left, [PNG])


@pytest.mark.parametrize("data", [b"BM" + bytes(200), b"\xff\xfb\x90" + bytes(200)], ids=["BMP", "MP3"])
def test_bare_base64_is_known_by_its_bytes(data):
    assert [item.data for item in parse(body({"file": b64(data)})).media] == [data]
    assert not parse(body({"token": b64(bytes(range(200))), "words": "a" * 200})).media


def test_a_field_that_would_be_lost_with_a_part_is_refused():
    with pytest.raises(InvalidRequest, match="'caption'"):
        parse(body([image_part(PNG) | {"caption": "wet"}]))
