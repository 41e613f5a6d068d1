"""A real gateway process, and what tests and benchmarks ask of it."""

import http.client
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

PATIENCE_S = 120
# The GPUs that gateways may use, as in CUDA_VISIBLE_DEVICES.
GPUS = os.environ.get("TEST_GPUS", "")
# Values of a model's `runtime`. `auto` selects llama.cpp for the tiny test models.
RUNTIMES = ("llama.cpp", "torch")


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def usage(self):
        assert self.status == 200, self.body
        return self.json["usage"]

    @property
    def probabilities(self):
        """Flat, by question and key, so that pytest.approx can compare two replies."""
        assert self.status == 200, self.body
        return {
            (question, key): probability
            for question, answer in self.json["answers"].items()
            for key, probability in (answer.get("probabilities") or {"noul": answer["noul"]}).items()
        }

    @property
    def fault(self):
        assert self.status == 422, self.body
        return self.json["detail"][0]


class Gateway:
    """`models` maps a name to a file, or to a model's configuration. Other keywords are top-level settings."""

    def __init__(self, models, *, environment=None, **settings):
        self._folder = tempfile.TemporaryDirectory()
        self.config_file = Path(self._folder.name, "config.yaml")
        self.configure(models, **settings)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "decisiond", "serve", "--config", self.config_file],
            env={
                **os.environ,
                "CUDA_VISIBLE_DEVICES": GPUS,
                "XDG_STATE_HOME": self._folder.name,
                **(environment or {}),
            },
            stderr=subprocess.PIPE,
            text=True,
        )
        self.log = []
        self.default_headers = {}
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        self._clients = ThreadPoolExecutor(64)

    def configure(self, models, **settings):
        """Replaces the file as Kubernetes does a ConfigMap's, by swapping a symlink."""
        models = {name: model if isinstance(model, dict) else {"source": model} for name, model in models.items()}
        self.write_config(json.dumps({"models": models, "port": 0, "log_format": "json", **settings}, default=str))

    def write_config(self, text):
        version = Path(tempfile.mkdtemp(dir=self._folder.name), "config.yaml")
        version.write_text(text)
        version.with_name("link").symlink_to(version)
        version.with_name("link").replace(self.config_file)

    def __enter__(self):
        try:
            wait_until(lambda: self.events("ready") or not self._reader.is_alive(), "the gateway to start")
            assert self.events("ready"), "".join(self.log)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.process.kill()
        self.wait()
        self._clients.shutdown(cancel_futures=True)
        self._folder.cleanup()

    def wait(self):
        status = self.process.wait(PATIENCE_S)
        self._reader.join()
        return status

    def startup_error(self):
        try:
            assert self.wait() == 1, "".join(self.log)
        finally:
            self.close()
        return self.log[-1]

    def _read_log(self):
        with self.process.stderr:
            for line in self.process.stderr:
                self.log.append(line)

    def events(self, name):
        return [json.loads(line) for line in list(self.log) if line.startswith("{") and f'"event": "{name}"' in line]

    @property
    def url(self):
        if not hasattr(self, "_url"):
            self._url = wait_until(lambda: self.events("listening"))[0]["url"]
        return self._url

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=5 * PATIENCE_S)

    def call(self, method, path, body=None, headers=None):
        connection = self.connect()
        try:
            connection.request(method, path, body, self.default_headers | (headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path, headers=None):
        return self.call("GET", path, headers=headers)

    def post(self, body, headers=None, path="/v1/systemone"):
        """Past the answer cache, unless the headers say otherwise, so that a repeated request reaches the model."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.call(
            "POST",
            path,
            data,
            {"Content-Type": "application/json", "Cache-Control": "no-cache", **(headers or {})},
        )

    def ask(self, state, questions, **fields):
        return self.post({"state": state, "questions": questions, **fields})

    def post_later(self, body, headers=None, path="/v1/systemone"):
        return self._clients.submit(self.post, body, headers, path)

    def post_together(self, bodies, headers=None):
        return [reply.result() for reply in [self.post_later(body, headers) for body in bodies]]

    def run_lanes(self, lanes):
        """Each lane is one client's requests, in order."""
        return list(self._clients.map(lambda lane: [self.post(body) for body in lane], lanes))

    def metrics(self, headers=None):
        """A function that sums the samples of one scrape that have a name and some labels."""
        families = text_string_to_metric_families(self.get("/metrics", headers).body.decode())
        samples = [sample for family in families for sample in family.samples]

        def total(name, **labels):
            wanted = {label: str(value) for label, value in labels.items()}.items()
            found = [
                each.value for each in samples if each.name == f"decisiond_{name}" and wanted <= each.labels.items()
            ]
            assert found, f"no series {name} {labels}"
            return sum(found)

        return total

    def metric(self, name, **labels):
        return self.metrics()(name, **labels)

    def worker_pids(self):
        """The newest process of each worker."""
        return list(
            {(event["model"], event["worker"]): event["pid"] for event in self.events("worker_started")}.values()
        )

    def wait_for_ready_workers(self, count):
        wait_until(lambda: self.metric("worker_state", state="ready") == count, f"{count} ready workers")


@contextmanager
def steady_load(gateway, make_body, clients=4, headers=None):
    """Gives a list that grows by (request, reply) until the block ends."""
    exchanges, stop, numbers = [], threading.Event(), itertools.count()

    def client():
        while not stop.is_set():
            body = make_body(next(numbers))
            exchanges.append((body, gateway.post(body, headers)))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield exchanges
        finally:
            stop.set()
    for each in running:
        each.result()
