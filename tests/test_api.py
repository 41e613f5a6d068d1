"""The wire: what is accepted, what is refused and how, and what the replies hold."""

import gzip
import json
import socket
import zlib
from compression import zstd
from urllib.parse import urlsplit

import psutil
import pytest

from decisiond import formulas, limits
from tests.harness import Gateway, wait_until

NOUL = {"type": "noul", "instructions": "Is it late?"}
BODY = {"state": "It came on Monday.", "questions": {"q": NOUL}}


def asking(question):
    return {"state": "x", "questions": {"q": question}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_a_reply_has_every_field_of_every_type(d1):
    levels = ["none", {"harm": "some", "id": 2**70}, ["a", "lot"]]
    questions = {
        "z": NOUL,
        "a": {"type": "choice", "instructions": None, "criteria": {"refund": {"what": "money back"}, "other": None}},
        "m": {"type": "score", "criteria": levels},
    }
    reply = d1.ask(["any", {"json": 1}], questions, model="jev-latest")
    noul, choice, score = reply.json["answers"].values()
    assert reply.json["model"] == "lfm2-d1"
    assert noul == {"type": "noul", "noul": noul["noul"]}
    assert list(choice["probabilities"]) == ["refund", "other"]
    assert choice["choice"] == max(choice["probabilities"], key=choice["probabilities"].get)
    assert choice["confidence"] == pytest.approx(2 * max(choice["probabilities"].values()) - 1)
    assert score["legend"] == dict(zip("012", levels, strict=True))
    assert score["score"] == pytest.approx(score["probabilities"]["1"] + 2 * score["probabilities"]["2"])
    assert set(reply.usage) == {"input_tokens", "output_tokens", "prompt_tokens", "computed_tokens"}
    assert reply.headers["x-typesafe-request-id"].startswith("req_")


def test_formulas_give_the_published_example():
    assert formulas.choice_confidence([0.7, 0.2, 0.1]) == pytest.approx(0.55)
    assert formulas.mean_level([0.1, 0.6, 0.3]) == pytest.approx(1.2)
    assert formulas.score_confidence([0.1, 0.6, 0.3]) == pytest.approx(0.4)


def test_a_question_with_one_option_needs_no_worker(d1):
    forced = {"c": {"type": "choice", "criteria": {"only": None}}, "s": {"type": "score", "criteria": ["only"]}}
    reply = d1.ask("x", forced)
    assert reply.probabilities == {("c", "only"): 1, ("s", "0"): 1}
    assert [answer["confidence"] for answer in reply.json["answers"].values()] == [1, 1]
    assert reply.usage["prompt_tokens"] == 0
    mixed = d1.ask("x", {"c": forced["c"], "q": NOUL, "s": forced["s"]})
    assert mixed.probabilities == pytest.approx(reply.probabilities | d1.post(asking(NOUL)).probabilities, abs=0.005)


@pytest.mark.parametrize(
    ("encode", "headers"),
    [
        (gzip.compress, {"Content-Encoding": "gzip"}),
        (zstd.compress, {"Content-Encoding": "zstd"}),
        (lambda body: b"\xef\xbb\xbf" + body + b"\r\n", {}),
        (bytes, {"Content-Type": "application/x-www-form-urlencoded"}),
    ],
    ids=["gzip", "zstd", "saved on Windows", "curl -d"],
)
def test_bodies_as_clients_send_them(d1, encode, headers):
    reply = d1.post(encode(json.dumps(BODY).encode()), headers)
    assert reply.probabilities == pytest.approx(d1.post(BODY).probabilities, abs=0.005)


def test_a_description_of_white_space_does_not_hide_its_key(d1):
    blank, absent = ({"type": "choice", "criteria": {"refund": text, "other": text}} for text in (" ", None))
    assert d1.post(asking(blank)).probabilities == pytest.approx(d1.post(asking(absent)).probabilities, abs=0.005)


def test_harmless_fields_are_ignored(d1):
    extras = {"x_trace": 1, "seed": 7, "user": "u", "metadata": {}, "keep_alive": "5m", "assets": None, "images": []}
    assert d1.post(BODY | extras).status == 200


@pytest.mark.parametrize(
    ("body", "location", "code"),
    [
        (b"", [], "json_invalid"),
        (b'{"state": "x", ', [], "json_invalid"),
        (b'{"state": "caf\xe9"}', [], "json_invalid"),
        (b'{"state": "\\ud83d"}', [], "json_invalid"),
        (b'{"state": [NaN]}', [], "json_invalid"),
        (b'{"state": "x", "questions": {"q": {"type": "noul"}, "q": {"type": "noul"}}}', [], "json_invalid"),
        (b'{"state": [1e999], "questions": {"q": {"type": "noul"}}}', ["state", 0], "finite_number"),
        (b"[" * 100_000, [], "json_invalid"),
        ([], [], "dict_type"),
        ({"questions": {"q": NOUL}}, ["state"], "missing"),
        (BODY | {"state": 7}, ["state"], "content_type"),
        (BODY | {"state": nested(limits.MAX_NESTING + 1)}, ["state"], "too_deep"),
        (BODY | {"state": [0] * (limits.MAX_VALUES + 2)}, [], "too_long"),
        (BODY | {"state": "x" * limits.MAX_TEXT_BYTES}, [], "too_long"),
        (BODY | {"metadata": [nested(90)] * 6000}, [], "too_long"),
        (BODY | {"state": [-(10**1000)]}, ["state", 0], "finite_number"),
        (BODY | {"image": "x"}, ["image"], "extra_forbidden"),
        (BODY | {"truncate": "yes"}, ["truncate"], "bool_type"),
        (BODY | {"model": "nope"}, ["model"], "unknown_model"),
        (BODY | {"questions": {}}, ["questions"], "too_short"),
        (BODY | {"questions": {"": NOUL}}, ["questions", "", "[key]"], "string_too_short"),
        (BODY | {"questions": dict.fromkeys(map(str, range(1025)), NOUL)}, ["questions"], "too_long"),
        (asking({"type": "vote"}), ["questions", "q"], "question_type"),
        (asking({"type": ["noul"]}), ["questions", "q"], "question_type"),
        (asking({"type": "box"}), ["questions", "q", "type"], "unsupported_question"),
        (asking(NOUL | {"critera": {}}), ["questions", "q", "noul", "critera"], "extra_forbidden"),
        (asking(NOUL | {"criteria": ["a"]}), ["questions", "q", "noul", "criteria"], "dict_type"),
        (
            asking(NOUL | {"criteria": {"yes": "a"}}),
            ["questions", "q", "noul", "criteria", "yes", "[key]"],
            "literal_error",
        ),
        (asking({"type": "choice", "criteria": {}}), ["questions", "q", "choice", "criteria"], "too_short"),
        (asking({"type": "choice", "criteria": {"": " "}}), ["questions", "q", "choice", "criteria"], "blank_option"),
        (asking({"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}), ["questions", "q"], "too_long"),
        (
            asking({"type": "score", "criteria": ["a", None]}),
            ["questions", "q", "score", "criteria", 1],
            "content_type",
        ),
        (asking({"type": "score", "criteria": list("abcdefghijk")}), ["questions", "q"], "too_long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_body_is_422_and_names_the_field(d1, body, location, code):
    fault = d1.post(body).fault
    assert (fault["loc"], fault["type"]) == (["body", *location], code)


def test_content_may_be_nested_up_to_the_limit(d1):
    assert d1.post(BODY | {"state": nested(limits.MAX_NESTING)}).status == 200


def test_data_that_only_mentions_media_is_text(d1):
    state = [{"type": "image", "file": "cat.png"}, {"type": ["audio"]}, "data: none"]
    assert d1.ask(state, {"q": {"type": "choice", "criteria": {"type": "audio", "other": None}}}).status == 200


@pytest.mark.parametrize(("encoding", "module"), [("gzip", gzip), ("deflate", zlib), ("zstd", zstd)])
def test_a_body_that_is_not_encoded_as_it_says_is_the_callers_fault(d1, encoding, module):
    plain = json.dumps(BODY).encode()
    whole = module.compress(plain)
    assert d1.post(whole, {"Content-Encoding": encoding}).status == 200
    for body in plain, whole[:-3], whole + whole:
        assert d1.post(body, {"Content-Encoding": encoding}).fault["type"] == "encoding_invalid"


@pytest.mark.parametrize("encoding", ["lzma", "br"])
def test_an_unknown_encoding_is_named(d1, encoding):
    reply = d1.post(BODY, {"Content-Encoding": encoding})
    assert (reply.status, reply.json["detail"]["error_type"]) == (415, "unsupported_encoding")


def test_a_compressed_body_is_limited_by_what_it_expands_to(d1):
    compressor = zstd.ZstdCompressor()
    gigabyte = b"".join(compressor.compress(b" " * 2**24) for _ in range(64)) + compressor.flush()
    reply = d1.post(gigabyte, {"Content-Encoding": "zstd"})
    assert (reply.status, reply.json["detail"]["error_type"]) == (413, "request_too_large")
    assert d1.post(BODY).status == 200
    assert psutil.Process(d1.process.pid).memory_info().rss < 400 * limits.MIB


def test_an_oversized_body_is_refused_before_it_is_sent(d1):
    reply = d1.call("POST", "/v1/systemone", headers={"Content-Length": str(limits.MAX_BODY_BYTES + 1)})
    assert reply.status == 413


def test_a_wrong_path_or_method_gets_json(d1):
    assert d1.get("/v1/v1/systemone").json["detail"]["error_type"] == "not_found"
    reply = d1.get("/v1/systemone")
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")


@pytest.mark.parametrize(("offered", "kept"), [("trace-1", True), ('a" level=error', False)])
def test_a_callers_request_id_is_kept_if_it_is_plain(d1, offered, kept):
    request_id = d1.post(BODY, {"X-Request-Id": offered}).headers["x-request-id"]
    assert (request_id == offered) is kept
    wait_until(lambda: request_id in [event["request_id"] for event in d1.events("request")])


def test_callers_text_reaches_neither_the_log_nor_the_metrics(d1):
    secret = "hunter2"
    question = {"type": "choice", "instructions": secret, "criteria": {secret: secret, "b": None}}
    d1.post({"state": secret, "questions": {secret: question}}, {"Authorization": f"Bearer {secret}"})
    d1.post(BODY | {"model": secret})
    d1.post(BODY | {secret: secret})
    address = urlsplit(d1.url)
    with socket.create_connection((address.hostname, address.port)) as raw:
        raw.sendall(f"POST / HTTP/1.1\r\nAuthorization : Bearer {secret}\r\n\r\n".encode())
        assert b" 400 " in raw.recv(100)
    last = d1.post(BODY).headers["x-request-id"]
    wait_until(lambda: last in d1.log[-1])
    assert all(json.loads(line) and secret not in line for line in d1.log)
    assert secret.encode() not in d1.get("/metrics").body


def test_the_gateway_process_loads_no_model_code(d1):
    mapped = [mapping.path for mapping in psutil.Process(d1.process.pid).memory_maps()]
    assert mapped
    assert not [path for path in mapped if "numpy" in path or "llama" in path]


class TestSeveralModelsWithKeys:
    @pytest.fixture(scope="class")
    @classmethod
    def gateway(cls, d1_file):
        models = {
            "long": {"source": d1_file, "description": "For long tickets", "release_date": "2026-12-01"},
            "short": {"source": d1_file, "context": 64},
        }
        tenants = {"a": {"api_key_env": "A_KEY"}, "b": {"api_key_env": "B_KEY"}}
        with Gateway(models, tenants=tenants, environment={"A_KEY": "key-a", "B_KEY": "key-b"}) as gateway:
            yield gateway

    A, B = ({"Authorization": f"Bearer key-{name}"} for name in "ab")

    def test_a_request_goes_to_the_model_that_it_names(self, gateway):
        body = BODY | {"state": "word " * 80}
        assert gateway.post(body | {"model": "long"}, self.A).json["model"] == "long"
        assert gateway.post(body | {"model": "short"}, self.A).fault["type"] == "max_tokens_exceeded"

    @pytest.mark.parametrize("name", ["nope", "jev-latest", None])
    def test_an_unknown_name_gets_the_known_ones(self, gateway, name):
        assert gateway.post(BODY | {"model": name}, self.A).fault["msg"].endswith("long, short")

    def test_models_are_listed(self, gateway):
        long, short = gateway.get("/v1/models", self.A).json["models"]
        assert (long["name"], long["description"], long["release_date"]) == ("long", "For long tickets", "2026-12-01")
        assert (long["x_context"], short["x_context"], short["x_family"]) == (32768, 64, "lfm2-d1")

    @pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer key-c"}, {"Authorization": "Bearer \xff"}])
    def test_only_health_needs_no_key(self, gateway, headers):
        for reply in gateway.post(BODY, headers), gateway.get("/v1/models", headers), gateway.get("/metrics", headers):
            assert (reply.status, reply.json["detail"]["error_type"]) == (401, "authentication_error")
        assert [gateway.get(path, headers).status for path in ("/livez", "/readyz", "/health")] == [200] * 3

    def test_tenants_share_no_cache(self, gateway):
        body = BODY | {"model": "long", "state": "Only ours. " * 100}
        cold, warm, other = (gateway.post(body, key).usage for key in (self.A, self.A, self.B))
        assert warm["computed_tokens"] < cold["computed_tokens"] / 2
        assert other["computed_tokens"] == other["prompt_tokens"]

    def test_workers_are_not_given_the_keys(self, gateway):
        for pid in gateway.worker_pids():
            assert not {"A_KEY", "B_KEY"} & set(psutil.Process(pid).environ())


def test_a_malformed_part_header_is_refused_and_not_logged(d1):
    body = b'--b\r\nContent-Disposition: form-data; my"secret\r\n\r\n{}\r\n--b--\r\n'
    reply = d1.post(body, {"Content-Type": "multipart/form-data; boundary=b", "X-Request-Id": "malformed"})
    assert reply.fault["type"] == "multipart_invalid"
    wait_until(lambda: any(event["request_id"] == "malformed" for event in d1.events("request")))
    assert "secret" not in "".join(d1.log)


def test_a_number_past_a_double_is_refused_in_a_question_that_was_seen_with_null(d1):
    body = b'{"state": "x", "questions": {"q": {"type": "noul", "instructions": {"a": %s}}}}'
    assert d1.post(body % b"null").status == 200
    assert d1.post(body % b"1e999").fault["type"] == "finite_number"
