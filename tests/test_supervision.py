"""Workers that crash, hang, lie or cannot start, and a gateway that is told to stop."""

import os
import random
import signal
import socket
import subprocess
import sys

import gguf
import numpy as np
import psutil
import pytest

from tests.harness import Gateway, is_running, wait_until
from tests.models import altered_model
from tests.workloads import prose, questions

NOUL = {"type": "noul", "instructions": "Is it late?"}
BODY = {"state": "It came on Monday.", "questions": {"q": NOUL}}
TEMPLATE_KEY = "tokenizer.chat_template.systemone"


def workers(model_file, count=1, **settings):
    return {"d1": {"source": model_file, "devices": ["cpu"] * count, "threads": 1, **settings}}


def traffic(count):
    rng = random.Random(0)
    return [{"state": prose(rng, 20), "questions": questions(rng, 4)} for _ in range(count)]


def with_template(d1_file, folder, start):
    template = gguf.GGUFReader(d1_file).fields[TEMPLATE_KEY].contents()
    return altered_model(d1_file, folder / "altered.gguf", metadata={TEMPLATE_KEY: start + template})


@pytest.fixture(scope="module")
def poisonable(d1_file, tmp_path_factory):
    """Its template never finishes with the state "poison"."""
    loop = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    return with_template(d1_file, tmp_path_factory.mktemp("model"), f"{{% if state == 'poison' %}}{loop}{{% endif %}}")


@pytest.mark.parametrize(("harm", "loss"), [(signal.SIGKILL, "killed"), (signal.SIGSTOP, "frozen")])
def test_losing_a_worker_under_load_fails_nothing_and_changes_no_answer(d1_on_runtime, d1_file, runtime, harm, loss):
    bodies = traffic(40)
    with Gateway(workers(d1_file, 2, runtime=runtime)) as gateway:
        victim = gateway.worker_pids()[0]
        replies = [gateway.post_later(body) for body in bodies]
        replies[0].result()
        os.kill(victim, harm)
        for reply, calm in zip(replies, d1_on_runtime.post_together(bodies), strict=True):
            assert reply.result().probabilities == pytest.approx(calm.probabilities, abs=0.005)
        gateway.wait_for_ready_workers(2)
        metrics = gateway.metrics()
        assert not is_running(victim)
    assert metrics("worker_restarts_total") == metrics("worker_restarts_total", reason=loss) == 1
    assert metrics("retries_total") > 0
    assert metrics("computed_tokens_total") + metrics("overhead_tokens_total") == metrics("worker_tokens_total")


def test_requests_wait_for_the_only_worker_to_be_replaced(d1_file, runtime):
    with Gateway(workers(d1_file, runtime=runtime)) as gateway:
        os.kill(gateway.worker_pids()[0], signal.SIGSEGV)
        assert wait_until(lambda: gateway.events("worker_lost"))[0]["restart_in_s"] == 0
        assert gateway.get("/readyz").status == gateway.post(BODY).status == 200


def test_a_request_that_hangs_workers_is_refused_and_its_neighbours_are_answered(poisonable):
    poison = BODY | {"state": "poison"}
    with Gateway(workers(poisonable, stuck_after_s=1.5)) as gateway:
        first = gateway.post_later(poison)
        wait_until(lambda: gateway.metric("queue_bytes"))
        assert [reply.status for reply in gateway.post_together(traffic(5))] == [200] * 5
        assert first.result().fault["type"] == gateway.post(poison).fault["type"] == "kills_worker"
        assert gateway.post(BODY).status == 200
        assert gateway.metric("worker_restarts_total") == gateway.metric("worker_restarts_total", reason="stuck") == 2


def test_a_request_that_hangs_workers_is_found_out_although_its_caller_keeps_leaving(poisonable):
    poison = BODY | {"state": "poison"}
    with Gateway(workers(poisonable, stuck_after_s=1.5), request_timeout_s=0.5) as gateway:
        wait_until(lambda: gateway.post(poison).status == 422)
        assert gateway.metric("worker_restarts_total") == 2


def test_a_model_that_cannot_come_back_is_refused_at_once_and_spares_the_others(d1_file, tmp_path):
    fragile = altered_model(d1_file, tmp_path / "fragile.gguf")
    with Gateway({"fragile": fragile, "sound": d1_file}, default="fragile") as gateway:
        fragile.rename(tmp_path / "away")
        (started,) = [event for event in gateway.events("worker_started") if event["model"] == "fragile"]
        os.kill(started["pid"], signal.SIGKILL)
        wait_until(lambda: len(gateway.events("worker_lost")) >= 3)
        assert [event["restart_in_s"] for event in gateway.events("worker_lost")][:3] == [0, 0.5, 1]
        refused = gateway.post(BODY)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "2")
        assert gateway.get("/readyz").status == gateway.post(BODY | {"model": "sound"}).status == 200
        (tmp_path / "away").rename(fragile)
        gateway.wait_for_ready_workers(2)
        assert gateway.post(BODY).status == 200


def test_a_worker_that_goes_bad_while_it_runs_is_taken_out(d1_file, tmp_path):
    model_file = altered_model(d1_file, tmp_path / "rotting.gguf")
    with Gateway(workers(model_file, probe_interval_s=0.2)) as gateway:
        # The weights are mapped, so the worker sees this at once.
        (norm,) = [each for each in gguf.GGUFReader(model_file, "r+").tensors if each.name == "token_embd_norm.weight"]
        norm.data[:] = 0
        wait_until(lambda: gateway.get("/readyz").status == 503)
        assert gateway.events("worker_lost")[0]["loss"] == "probe_failed"
        assert (gateway.post(BODY).status, gateway.get("/livez").status) == (503, 200)


def test_scores_that_are_not_finite_are_an_error_and_no_answer(d1_file, tmp_path, runtime):
    label = gguf.GGUFReader(d1_file).fields["tokenizer.ggml.tokens"].contents().index("B")

    def spoil(name, values):
        if name == "token_embd.weight":
            values[label] = np.nan
        return values

    with Gateway(workers(altered_model(d1_file, tmp_path / "nan.gguf", tensors=spoil), runtime=runtime)) as gateway:
        healthy = gateway.post(BODY)
        reply = gateway.ask("x", {"q": {"type": "choice", "criteria": {"one": None, "two": None}}})
        assert (reply.status, reply.json["detail"]["error_type"]) == (500, "model_error")
        assert gateway.post(BODY).probabilities == pytest.approx(healthy.probabilities, abs=0.005)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensors": lambda name, values: values * (name != "token_embd_norm.weight")}, "whatever the input"),
        ({"tensors": lambda name, values: values * (np.nan if name == "token_embd_norm.weight" else 1)}, "not finite"),
        ({"metadata": {"lfm2.decision.type": "d9"}}, "decision family 'd9'"),
        ({"metadata": {"general.architecture": "other"}}, "llama.cpp cannot load"),
        ({"metadata": {TEMPLATE_KEY: None}}, "no `systemone` template"),
        ({"metadata": {TEMPLATE_KEY: "{{ ''.__class__.__mro__[1].__subclasses__() }}"}}, "SecurityError"),
    ],
    ids=["collapsed", "NaN", "unknown family", "unknown architecture", "no template", "escape from the sandbox"],
)
def test_a_bad_model_never_becomes_ready_and_serve_says_why(d1_file, tmp_path, change, message):
    gateway = Gateway({"sound": d1_file, "bad": altered_model(d1_file, tmp_path / "bad.gguf", **change)})
    error = gateway.startup_error()
    assert error.startswith("model 'bad' cannot start") and message in error
    assert not gateway.events("ready")
    assert not any(map(is_running, gateway.worker_pids()))


def test_known_answers_are_part_of_the_probe(d1, d1_file):
    truth = d1.post(BODY).probabilities["q", "noul"] > 0.5
    known = {"state": BODY["state"], "question": NOUL}
    with Gateway(workers(d1_file, known_answers=[known | {"expect": truth}])) as gateway:
        assert gateway.get("/readyz").status == 200
    assert (
        "known_answers[0]" in Gateway(workers(d1_file, known_answers=[known | {"expect": not truth}])).startup_error()
    )


def test_a_gateway_is_alive_but_not_ready_while_a_model_loads(d1_file):
    gateway = Gateway(workers(d1_file))
    (worker,) = wait_until(gateway.worker_pids)
    os.kill(worker, signal.SIGSTOP)
    try:
        statuses = [gateway.get("/livez").status, gateway.get("/readyz").status, gateway.post(BODY).status]
    finally:
        os.kill(worker, signal.SIGCONT)
    with gateway:
        assert statuses == [200, 503, 503]


def test_no_worker_outlives_a_killed_gateway(d1_file):
    with Gateway(workers(d1_file, 2)) as gateway:
        pids = gateway.worker_pids()
        os.kill(pids[0], signal.SIGSTOP)
    wait_until(lambda: not any(map(is_running, pids)))


def test_sigterm_with_a_full_queue_answers_what_was_accepted_and_leaves_nothing(d1_file):
    with Gateway({"d1": {"source": d1_file, "threads": 1, "queue": {"max_requests": 11}}}) as gateway:
        (worker,) = gateway.worker_pids()
        os.kill(worker, signal.SIGSTOP)
        replies = [gateway.post_later(traffic(1)[0] | {"state": prose(random.Random(0), 400)})]
        wait_until(lambda: gateway.metric("queue_bytes"))
        replies += [gateway.post_later(body) for body in traffic(10)]
        wait_until(lambda: gateway.metric("queue_fill") == 1)
        assert gateway.post(BODY).status == 429
        for pid in gateway.process.pid, worker:
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: gateway.get("/readyz").status == 503)
        refused = gateway.post(BODY)
        assert (refused.status, refused.headers["Connection"]) == (503, "close")
        os.kill(worker, signal.SIGCONT)
        assert [reply.result().status for reply in replies] == [200] * 11
        assert gateway.wait() == 0
        assert not is_running(worker) and not gateway.events("worker_lost")


def test_cpu_workers_are_pinned_to_their_own_cores(d1_file):
    allowed = os.sched_getaffinity(0)
    with Gateway({"d1": {"source": d1_file, "devices": ["cpu", "cpu"]}}) as gateway:
        threads = [psutil.Process(pid).threads() for pid in gateway.worker_pids()]
        first, second = ({core for thread in each for core in os.sched_getaffinity(thread.id)} for each in threads)
    assert first | second == allowed
    assert len(allowed) == 1 or not first & second


class TestGpus:
    @pytest.fixture
    def three_gpus(self, tmp_path):
        program = tmp_path / "nvidia-smi"
        program.write_text("#!/bin/sh\nprintf '0, GPU-aaaa\\n1, GPU-bbbb\\n2, GPU-cccc\\n'\n")
        program.chmod(0o755)
        return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "2,0"}

    @pytest.mark.parametrize(
        ("runtime_setting", "message"), [("llama.cpp", "is assigned a GPU"), ("auto", "PyTorch finds no GPU")]
    )
    def test_each_worker_is_given_its_own_and_none_falls_back_to_the_cpu(
        self, d1_file, three_gpus, tmp_path, runtime_setting, message
    ):
        # These GPUs do not exist, so the workers soon exit. Each writes down its environment as it starts.
        (tmp_path / "sitecustomize.py").write_text(
            "import os, sys, pathlib\n"
            "if any(argument.startswith('--socket') for argument in sys.orig_argv):\n"
            "    note = pathlib.Path(__file__).with_name(f'{os.getpid()}.seen')\n"
            "    note.write_text(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        )
        environment = three_gpus | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        }
        gateway = Gateway(
            {"d1": {"source": d1_file, "devices": [0, 1], "runtime": runtime_setting}}, environment=environment
        )
        assert message in gateway.startup_error()
        seen = {
            event["worker"]: (tmp_path / f"{event['pid']}.seen").read_text()
            for event in gateway.events("worker_started")
        }
        assert seen == {0: "GPU-cccc", 1: "GPU-aaaa"}

    def test_a_model_with_no_devices_runs_on_the_cpu_if_neither_runner_can_use_them(self, d1_file, three_gpus):
        with Gateway({"d1": {"source": d1_file, "threads": 1}}, environment=three_gpus) as gateway:
            assert [event["device"] for event in gateway.events("worker_started")] == ["cpu"]
            assert any("runs on the CPU" in line and "decisiond[torch]" in line for line in gateway.log)

    def test_one_that_the_gateway_was_not_given_is_an_error(self, d1_file, three_gpus):
        gateway = Gateway({"d1": {"source": d1_file, "devices": [2]}}, environment=three_gpus)
        assert "asks for GPU 2" in gateway.startup_error()


def test_a_port_that_is_taken_is_a_clear_error(d1_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in Gateway(workers(d1_file), port=taken.getsockname()[1]).startup_error()


def test_a_folder_named_workers_is_not_mistaken_for_ours(d1_file, tmp_path):
    (tmp_path / "decisiond_worker").mkdir()
    (tmp_path / "decisiond_worker" / "__init__.py").write_text("raise SystemExit(3)")
    command = [sys.executable, "-P", "-m", "decisiond", "serve", d1_file, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(" info ready url=http://127.0.0.1:" in line for line in process.stderr)
        finally:
            process.kill()
