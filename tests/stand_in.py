"""Hosted providers on loopback. They enforce their documented rules, and can be made to fail in each known way."""

import base64
import contextlib
import io
import json
import threading
import wave
import zlib
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "provider-secret-4711"
ENVIRONMENT = {"PROVIDER_KEY": KEY}
TOKENS_PER_CALL = 100
HOSTED_TYPES = {"liquid": {"box", "boxes", "text", "number", "date", "spans"}, "typesafe": {"box"}}
FAILURES = {
    "429": (429, {"Retry-After": "1"}, {"error": {"message": "slow down", "code": "rate_limit_exceeded"}}),
    "402": (402, {}, {"error": {"message": "no credit", "code": "insufficient_quota"}}),
    "401": (401, {}, {"error": {"message": f"Incorrect API key {KEY}", "code": "invalid_api_key"}}),
    "500": (500, {}, {"error": {"message": "oops"}}),
    "529": (529, {}, {"detail": {"error_type": "system_overloaded"}}),
    "422": (422, {}, {"error": {"message": f"too many tokens for {KEY}"}}),
    "redirect": (307, {"Location": "/elsewhere"}, {}),
    "firewall": (403, {}, b"<html>Blocked</html>"),
    "html": (200, {}, b"<html>Welcome</html>"),
    "malformed": (200, {}, {"answers": {"q": {"type": "noul", "noul": 7}}}),
}


@dataclass
class Seen:
    path: str
    headers: Message
    body: dict


def yes_for(state, question_id):
    """Differs with the state and the id, so that an answer in the wrong place shows."""
    return zlib.crc32(json.dumps([state, question_id]).encode()) % 101 / 100


def answer(state, question_id, question):
    kind, first = question["type"], yes_for(state, question_id)
    if kind == "noul":
        return {"type": kind, "noul": first}
    if question.get("multiple"):
        return {
            "type": kind,
            "choices": list(question["criteria"]),
            "probabilities": dict.fromkeys(question["criteria"], 0.9),
        }
    if kind not in ("choice", "score"):
        return {"type": kind, kind: {"top": 0.1}, "found": 0.9, "asked": question}
    keys = (
        list(question["criteria"]) if kind == "choice" else [str(level) for level in range(len(question["criteria"]))]
    )
    probabilities = dict.fromkeys(keys, 0.0) | {keys[0]: first, keys[-1]: round(1 - first, 2)}
    # Values that are wrong on purpose, since the gateway must derive its own.
    return {"type": kind, "probabilities": probabilities, "confidence": -1, "score": -1}


def check_liquid(body, headers):
    assert "Content-Encoding" not in headers and int(headers["Content-Length"]) < 4_500_000
    assert body.keys() <= {"model", "state", "questions", "images", "media"} and len(body["questions"]) <= 128
    assert len(body.get("images", [])) <= 8
    assert all(
        url.startswith(("data:image/png", "data:image/jpeg", "data:image/webp")) for url in body.get("images", [])
    )
    for clip in body.get("media", []):
        with wave.open(io.BytesIO(base64.b64decode(clip["data"]))) as file:
            assert clip["type"] == "audio" and file.getsampwidth() == 2
    for question in body["questions"].values():
        assert question["instructions"]
        count = len(question.get("criteria", "ab"))
        assert 2 <= count <= (10 if question["type"] == "score" else 255)


def check_typesafe(body, headers):
    assert body.keys() <= {"model", "state", "questions", "assets"} and body["state"] is not None
    assert body.get("assets") != {}
    for placeholder, asset in body.get("assets", {}).items():
        assert headers["TypeSafe-Danger-Zone-Images"] == "true" and placeholder in json.dumps(body["state"])
        assert asset["format"] in ("png", "jpg", "jpeg") and base64.b64decode(asset["data_base64"], validate=True)
    for question in body["questions"].values():
        assert question.get("instructions") or question.get("criteria")


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, provider):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.provider = provider
        self.seen, self.broken_rules, self.connections = [], [], 0
        self.failure, self.reply_headers = None, {}
        self.may_answer = threading.Event()
        self.may_answer.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()
        assert not self.broken_rules

    def config(self, **changes):
        url, model = f"http://127.0.0.1:{self.server_port}", {"liquid": "d1.2", "typesafe": "jev-1.14.0"}[self.provider]
        return {"provider": self.provider, "model": model, "base_url": url, "api_key_env": "PROVIDER_KEY", **changes}

    def fail(self, failure):
        self.failure = failure
        (self.may_answer.clear if failure == "hang" else self.may_answer.set)()

    def respond(self, seen):
        try:
            assert (
                seen.path == "/v1/systemone" and seen.headers["Authorization"] == f"Bearer {KEY}" and seen.body["model"]
            )
            {"liquid": check_liquid, "typesafe": check_typesafe}[self.provider](seen.body, seen.headers)
            kinds = {question["type"] for question in seen.body["questions"].values()}
            assert kinds <= {"noul", "choice", "score", *HOSTED_TYPES[self.provider]}
        except (AssertionError, KeyError, wave.Error) as error:
            self.broken_rules.append((error, seen.body))
            return 422, {}, {"error": {"message": "invalid"}}
        answers = {name: answer(seen.body["state"], name, each) for name, each in seen.body["questions"].items()}
        return (
            200,
            self.reply_headers,
            {"model": "theirs", "answers": answers, "usage": {"input_tokens": TOKENS_PER_CALL}},
        )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        seen = Seen(self.path, self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.seen.append(seen)
        self.server.may_answer.wait()
        failure = self.server.failure
        status, headers, body = FAILURES.get(failure) or self.server.respond(seen)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if failure == "cut" else data)
        self.close_connection |= failure == "cut"

    def log_message(self, *_):
        pass
