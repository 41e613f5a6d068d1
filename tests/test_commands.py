"""`decisiond ask`, `decisiond models`, and what they read: /v1/status and a response's routing fields."""

import base64
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from pydantic import TypeAdapter

from decisiond.api.status import Status
from decisiond.cli import main
from tests.harness import wait_until
from tests.keyed_gateway import OPEN_KEY, PRIVATE_KEY, TOO_LONG_FOR_D1, bearer, keyed_gateway
from tests.pictures import picture

NOUL = {"question": {"type": "noul", "instructions": "Late?"}}


@pytest.fixture(scope="module")
def started():
    with keyed_gateway() as started:
        yield started


@pytest.fixture
def gateway(started):
    return started[0]


@pytest.fixture
def host(started):
    started[1].fail(None)
    return started[1]


@pytest.fixture
def run(gateway, monkeypatch, capsys):
    """Gives what the command printed, on stdout if it succeeded and on stderr if it failed."""
    monkeypatch.setenv("COLUMNS", "120")

    def run(*arguments, stdin=b"", key=OPEN_KEY, url=gateway.url, status=0):
        monkeypatch.setenv("DECISIOND_API_KEY", key)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        exit_status, printed = main([*map(str, arguments), "--url", url]), capsys.readouterr()
        assert exit_status == status, printed.err
        assert not (printed.out if status else printed.err)
        return printed.err if status else printed.out

    return run


def model_status(gateway, name):
    return next(model for model in gateway.get("/v1/status").json["models"] if model["name"] == name)


@pytest.mark.parametrize(
    ("arguments", "question", "labels"),
    [
        ([], {"type": "noul"}, ["yes", "no"]),
        (["-o", "b=x=y", "-o", "a"], {"type": "choice", "criteria": {"b": "x=y", "a": None}}, ["b", "a"]),
        (["-l", "low", "-l", "high"], {"type": "score", "criteria": ["low", "high"]}, ["0 low", "1 high"]),
    ],
)
def test_ask_shows_the_probabilities_that_the_api_gives(gateway, run, arguments, question, labels):
    expected = gateway.ask("It is late.", {"question": question | {"instructions": "How?"}})
    answer = expected.json["answers"]["question"]
    shares = [answer["noul"], 1 - answer["noul"]] if "noul" in answer else list(answer["probabilities"].values())
    printed = run("ask", "How?", "-s", "It is late.", *arguments)
    rows = dict(re.findall(r"^(.+?) +([\d.]+)%", printed, re.MULTILINE))
    assert list(rows) == labels and [float(each) / 100 for each in rows.values()] == pytest.approx(shares, abs=0.005)
    assert "━" in printed and f"answered by d1, {expected.usage['input_tokens']} input tokens" in printed


def test_the_state_comes_from_an_argument_a_file_or_a_pipe(run, host, tmp_path):
    (file := tmp_path / "state.txt").write_text("\ufeffcafé\r\n")
    for name, arguments, stdin in ("A", ["-s", "café"], ""), ("B", ["-f", file], ""), ("C", [], "café\n"):
        reply = json.loads(run("ask", name, "-m", "hosted", "--json", *arguments, stdin=stdin.encode()))
        assert host.seen[-1].body["state"] == "café" and reply["answers"]["question"]["type"] == "noul"
        assert host.seen[-1].body["questions"]["question"]["instructions"] == name


def test_a_json_state_keeps_its_order_and_integers(run, host):
    state = '{"2": 123456789012345678901234567890, "1": []}'
    run("ask", "Late?", "-m", "hosted", "--state-is-json", "-s", state)
    assert json.dumps(host.seen[-1].body["state"]) == state


@pytest.mark.parametrize("state", [None, "Is it red?"])
def test_a_picture_goes_with_whatever_is_piped_in(gateway, run, tmp_path, state):
    (file := tmp_path / "a.png").write_bytes(picture())
    expected = gateway.ask(state, NOUL, files=[base64.b64encode(picture()).decode()])
    reply = json.loads(run("ask", "Late?", "--media", file, "--json", stdin=(state or "").encode()))
    assert reply["usage"]["input_tokens"] == expected.usage["input_tokens"]
    assert reply["answers"]["question"] == pytest.approx(expected.json["answers"]["question"], abs=0.005)


def test_text_stays_text_in_a_terminal(run):
    keys = ["[red]a[/red] :smile:", "\x1b[2J\x9b\u202eb\r"]
    options = [word for key in keys for word in ("-o", key)]
    printed = run("ask", "Which?", "-s", "x", *options)
    assert keys[0] in printed and r"\x1b[2J\x9b\u202eb\r" in printed
    as_json = run("ask", "Which?", "-s", "x", "--json", *options)
    assert list(json.loads(as_json)["answers"]["question"]["probabilities"]) == keys
    assert not set(printed + as_json) & set("\x1b\x9b\u202e\r")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-m", "fallback", "-s", TOO_LONG_FOR_D1], "Passed over d1: cannot_take"),
        (["-m", "canary", "-s", "x"], "answered by hosted as a canary"),
        (["-m", "escalating", "-s", "x"], "answered by hosted because d1 was unsure"),
        (["--truncate", "-s", TOO_LONG_FOR_D1], "Cut to fit"),
    ],
)
def test_ask_says_what_was_unusual(run, host, arguments, words):
    assert words in run("ask", "Late?", *arguments)


@pytest.mark.parametrize(
    ("arguments", "setting", "words"),
    [
        ([], {}, "There is no state"),
        ([], {"stdin": picture()}, "not UTF-8"),
        (["-s", "\udcff"], {}, "not valid UTF-8"),
        (["-f", "absent.txt"], {}, "Cannot read absent.txt"),
        (["-s", "{", "--state-is-json"], {}, "not JSON"),
        (["-s", "x", "-o", "a", "-o", "a=again"], {}, "'a' is given 2 times"),
        (["-s", "x", "-o", "a,b"], {}, "A lone option"),
        (["-s", "x", "-m", "d2"], {}, "model: There is no model 'd2'"),
        (["-s", "x"], {"key": ""}, "DECISIOND_API_KEY is unset"),
        (["-s", "x"], {"key": "wrong"}, "DECISIOND_API_KEY is not a key"),
        (["-s", "x"], {"key": "clé"}, "one line of ASCII"),
        (["-s", "x"], {"key": PRIVATE_KEY}, "may not use 'd1'"),
        (["-s", "x"], {"url": "no-scheme"}, "http://HOST:PORT"),
    ],
)
def test_a_mistake_is_named(run, arguments, setting, words):
    assert words in run("ask", "Late?", *arguments, **setting, status=1)


def test_a_gateway_that_is_not_listening_is_named(run):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert f"No answer from {url}" in run("models", url=url, status=1)


def test_the_commands_load_no_http_server(gateway):
    program = "import sys; from decisiond.cli import main; main(['models', *sys.argv[1:]]); "
    program += "main(['ask', 'Late?', '-s', 'x', *sys.argv[1:]]); sys.exit('aiohttp' in sys.modules)"
    command = [sys.executable, "-c", program, "--url", gateway.url]
    printed = subprocess.check_output(command, env=os.environ | {"DECISIOND_API_KEY": OPEN_KEY}, text=True)
    assert "MODEL" in printed and "answered by d1" in printed


def test_models_shows_the_status(gateway, run):
    status = json.loads(run("models", "--json"))
    assert status == gateway.get("/v1/status").json == TypeAdapter(Status).validate_python(status)
    rows = {line.split()[0]: line.split()[1:] for line in run("models").splitlines() if line}
    assert rows["d1"][:4] == ["ready", "cpu", "llama.cpp", "0"]
    assert rows["spare"] == ["unloaded", "cpu", "-", "0", "0/0", "0/0"]
    assert rows["hosted"][:2] == ["ready", "liquid"] and rows["canary"] == ["ready", "d1,", "hosted"]


def test_status_has_no_runtime_for_an_unloaded_model(gateway):
    (worker,) = model_status(gateway, "spare")["workers"]
    assert [worker[name] for name in ("runtime", "runtime_reason", "precision", "gpu_memory_bytes")] == [None] * 4


def test_status_counts_cache_hits(gateway):
    before, body = model_status(gateway, "d1"), {"state": "A state for the caches. " * 10, "questions": NOUL}
    for cache_control in "", "", "no-cache":
        gateway.post(body, {"Cache-Control": cache_control})
    after = model_status(gateway, "d1")
    assert [after["answer_cache"][name] - before["answer_cache"][name] for name in ("hits", "lookups")] == [1, 2]
    assert after["prefix_cache"]["lookups"] == before["prefix_cache"]["lookups"] + 2
    assert after["prefix_cache"]["hits"] == gateway.metric("prefix_cache_lookups_total", model="d1", result="hit")


def test_status_shows_work_that_is_held_up(gateway):
    (pid,) = gateway.worker_pids()
    os.kill(pid, signal.SIGSTOP)
    try:
        reply = gateway.post_later({"state": "x", "questions": NOUL})
        wait_until(lambda: model_status(gateway, "d1")["queue"]["tokens"])
    finally:
        os.kill(pid, signal.SIGCONT)
    assert reply.result().status == 200 and model_status(gateway, "d1")["queue"] == {"requests": 0, "tokens": 0}


def test_an_open_breaker_shows(gateway, host, run):
    host.fail("401")
    assert gateway.ask("x", NOUL, model="fragile").status == 502
    assert re.search(r"fragile +down +liquid, breaker open", run("models"))


def test_status_has_only_what_the_key_can_reach(gateway):
    assert gateway.get("/v1/status", bearer("wrong")).status == 401
    reply = gateway.get("/v1/status", bearer(PRIVATE_KEY))
    assert [model["name"] for model in reply.json["models"]] == ["d1"]
    assert reply.json["routes"] == [{"name": "fallback", "state": "ready", "models": ["d1"]}]
    assert b"open" not in reply.body


def test_a_response_explains_only_a_departure_from_the_first_choice(gateway, host):
    def routing(model, state="x"):
        reply = gateway.ask(state, NOUL, model=model).json
        return {name: value for name, value in reply.items() if name not in ("answers", "usage")}

    assert routing("fallback") == {"model": "d1"}
    passed_over = [{"model": "d1", "reason": "cannot_take"}]
    assert routing("fallback", TOO_LONG_FOR_D1) == {"model": "hosted", "x_passed_over": passed_over}
    assert routing("canary") == {"model": "hosted", "x_canary": True}
    host.fail("firewall")
    assert routing("canary") == {"model": "d1", "x_passed_over": [{"model": "hosted", "reason": "upstream_blocked"}]}


def test_the_openapi_document_needs_no_key(gateway):
    assert "/v1/systemone" in gateway.get("/openapi.json", bearer("wrong")).json["paths"]
