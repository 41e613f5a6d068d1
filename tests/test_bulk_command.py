"""`decisiond batch`, against real gateways."""

import csv
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from decisiond.cli import main
from tests.harness import Gateway, is_running, wait_until
from tests.models import tiny_model
from tests.stand_in import ENVIRONMENT, FAILURES, TOKENS_PER_CALL, StandIn, yes_for

QUESTIONS = {"late": {"type": "noul"}, "team": {"type": "choice", "criteria": {"=billing": None, "post": None}}}


class Files:
    def __init__(self, folder):
        self.input, self.questions, self.output = folder / "in.csv", folder / "questions.json", folder / "out.csv"
        self.questions.write_text(json.dumps(QUESTIONS))

    def fill(self, count):
        self.input.write_text("id,text\n" + "".join(f"{number},parcel {number}\n" for number in range(count)))

    def arguments(self, *more):
        return list(map(str, ["batch", self.input, "--questions", self.questions, "--output", self.output, *more]))

    def run(self, gateway, *more):
        return main(self.arguments("--url", gateway.url, *more))

    def rows(self):
        with self.output.open(newline="") as file:
            return list(csv.DictReader(file))

    def assert_whole(self, count):
        assert [(row["id"], row["decision_error"]) for row in self.rows()] == [(str(n), "") for n in range(count)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.delenv("DECISIOND_API_KEY", raising=False)
    return Files(tmp_path)


@pytest.fixture(scope="module")
def gateway(d1_file):
    with Gateway({"d1": {"source": d1_file, "threads": 1, "context": 512}}) as gateway:
        yield gateway


def test_rows_keep_their_order_and_columns_and_a_bad_one_stops_nothing(gateway, files, capsys):
    files.input.write_text(f"id;text\n1;late\n2;{'word ' * 2000}\n3;a;b\n4;=wet\n")
    assert files.run(gateway) == 0
    rows, printed = files.rows(), capsys.readouterr()
    assert [(row["id"], row["decision_error"][:6]) for row in rows] == [
        ("1", ""),
        ("2", "row 3:"),
        ("3", "row 4:"),
        ("4", ""),
    ]
    alone = gateway.ask({"id": "4", "text": "=wet"}, QUESTIONS).probabilities
    assert float(rows[3]["decision.late"]) == pytest.approx(alone["late", "noul"], abs=0.005)
    assert float(rows[3]["decision.team.p.post"]) == pytest.approx(alone["team", "post"], abs=0.005)
    assert rows[3]["text"] == "'=wet" and rows[3]["decision.team"] in ("'=billing", "post")
    assert "row 3: " in printed.err and "left" in printed.err
    assert "2 answered, 2 bad" in printed.out and "Bad rows: 3, 4" in printed.out


def test_jsonl_rows_gain_the_response_and_one_too_large_to_send_is_only_a_bad_row(gateway, files):
    files.input, files.output = files.input.with_suffix(".jsonl"), files.output.with_suffix(".jsonl")
    lines = [{"text": "a"}, {"text": "," * 600_000}, {"other": 1}, {"text": "word " * 2000}]
    files.input.write_text("\n".join(map(json.dumps, lines)))
    assert files.run(gateway, "--column", "text", "--truncate") == 0
    written = [json.loads(line) for line in files.output.read_text().splitlines()]
    decisions = [line.pop("decision") for line in written]
    assert written == lines and [each.get("row") for each in decisions] == [None, 2, 3, None]
    assert "x_truncated" in decisions[3]["answers"]["late"]


def test_a_rows_text_cannot_steer_the_terminal(gateway, files, capsys):
    files.input.write_text('id,\x1b[31m\n1,"data:image/png;base64,AAAA"\n2,late\n')
    files.questions.write_text(json.dumps({"\x1b[31m": {"type": "noul"}}))
    assert files.run(gateway) == 0
    printed = capsys.readouterr()
    assert r"row 2: \x1b[31m" in printed.err and "\x1b" not in printed.err + printed.out


def test_it_resumes_only_the_same_job_and_overwrites_nothing(gateway, files, capsys):
    def assert_refused(cause, *more):
        before = files.output.read_bytes()
        assert files.run(gateway, *more) == 1
        assert cause in capsys.readouterr().err and files.output.read_bytes() == before

    files.fill(3)
    assert files.run(gateway) == files.run(gateway) == 0
    files.assert_whole(3)
    assert_refused("the options changed", "--column", "text")
    files.questions.write_text(json.dumps(QUESTIONS | {"late": {"type": "noul", "instructions": "Late?"}}))
    assert_refused("the questions changed")
    files.fill(4)
    assert_refused("the input and the questions changed")
    files.output.with_name("out.csv.resume").unlink()
    assert_refused("other work")
    files.output = files.input
    assert_refused("would overwrite")


def test_what_would_fail_every_row_stops_the_run_with_nothing_written(gateway, files, capsys):
    files.fill(20)
    assert files.run(gateway, "--model", "absent") == 1
    files.questions.write_text(json.dumps({"when": {"type": "date"}}))
    assert files.run(gateway) == 1
    errors = capsys.readouterr().err
    assert "no model 'absent'" in errors and "needs a hosted model" in errors and not files.rows()


def test_killed_with_its_own_model_it_leaves_no_process_and_resumes_with_the_same_weights_only(
    gateway, d1_file, files, capsys
):
    config = files.input.with_name("config.yaml")
    config.write_text(json.dumps({"models": {"d1": {"source": str(d1_file), "threads": 1}}}))
    files.fill(300)
    command = [sys.executable, "-m", "decisiond", *files.arguments("--config", config)]
    with subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as process:
        try:
            wait_until(lambda: process.poll() is not None or (files.output.exists() and files.rows()))
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(children) == 2 and 0 < len(files.rows()) < 300
    wait_until(lambda: not any(is_running(child.pid) for child in children), "the model to end")

    config.write_text(json.dumps({"models": {"d1": {"source": str(tiny_model("lev")), "load": "on_demand"}}}))
    assert main(files.arguments("--config", config)) == 1
    assert "the model changed" in capsys.readouterr().err
    assert files.run(gateway) == 0
    files.assert_whole(300)
    assert "300 answered, 0 bad" in capsys.readouterr().out


def test_a_spent_budget_stops_the_run_and_outages_are_waited_out(files, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]

    def start(**limits):
        tenants, models = (
            {"a": {"api_key_env": "DECISIOND_API_KEY", **limits}},
            {"hosted": host.config(usd_per_million_tokens=1e4)},
        )
        return Gateway(models, tenants=tenants, environment=ENVIRONMENT | {"DECISIOND_API_KEY": "key-a"}, port=port)

    files.fill(60)
    with StandIn("liquid") as host, ThreadPoolExecutor(1) as thread:
        with start(budget={"usd": 0.001, "per": "day"}) as gateway:
            assert files.run(gateway) == 1
            assert "DECISIOND_API_KEY" in capsys.readouterr().err
            monkeypatch.setenv("DECISIOND_API_KEY", "key-a")
            assert files.run(gateway) == 1
            assert "budget" in capsys.readouterr().err and not files.rows()
        with start(requests_per_minute=50) as gateway:
            running = thread.submit(files.run, gateway)
            wait_until(lambda: any(event.get("failed_states") for event in gateway.events("request")))
        with start():
            assert running.result() == 0
    files.assert_whole(60)
    expected = [yes_for({"id": str(n), "text": f"parcel {n}"}, "late") for n in range(60)]
    assert [float(row["decision.late"]) for row in files.rows()] == pytest.approx(expected)
    assert f"Cost: ${60 * TOKENS_PER_CALL / 100:.6f}" in capsys.readouterr().out


def test_a_providers_fault_makes_a_bad_row_only_when_other_states_are_answered(files, capsys, monkeypatch):
    class Choking(StandIn):
        def respond(self, seen):
            return FAILURES["malformed"] if seen.body["state"] == "parcel 1" else super().respond(seen)

    monkeypatch.setattr("decisiond.commands.batch.client.pause_s", lambda *_: 0.01)
    files.fill(3)
    with Choking("liquid") as host, Gateway({"hosted": host.config()}, environment=ENVIRONMENT) as gateway:
        assert files.run(gateway, "--column", "text", "--patience", 30) == 0
        assert [row["decision_error"][:6] for row in files.rows()] == ["", "row 3:", ""]
        files.output.unlink()
        host.fail("malformed")
        assert files.run(gateway, "--patience", 1) == 1
    assert "no row was answered for 1 s" in capsys.readouterr().err and not files.rows()


def test_a_provider_that_refuses_every_state_stops_the_run_but_bad_first_rows_do_not(files):
    class Refusing(StandIn):
        refuses_all = True

        def respond(self, seen):
            is_refused = self.refuses_all or seen.body["state"] in [f"parcel {number}" for number in range(12)]
            return FAILURES["422"] if is_refused else super().respond(seen)

    files.fill(14)
    with Refusing("liquid") as host, Gateway({"hosted": host.config()}, environment=ENVIRONMENT) as gateway:
        assert files.run(gateway, "--column", "text") == 1 and not files.rows()
        host.refuses_all = False
        assert files.run(gateway, "--column", "text") == 0
    assert [bool(row["decision_error"]) for row in files.rows()] == [True] * 12 + [False] * 2
