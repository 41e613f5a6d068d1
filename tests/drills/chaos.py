"""The large layout under mixed traffic, while its parts fail one after another. Some target is always usable.

It fails on a wrong answer, a hang, a request that the SDKs' retries would not save, a leak, or a panel with no data.
"""

import argparse
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil

from tests.drills.layout import LargeLayout
from tests.drills.prometheus import panel_queries, scraping, series_of
from tests.drills.traffic import Traffic
from tests.harness import Gateway, wait_until
from tests.models import tiny_model
from tests.stand_in import ENVIRONMENT, FAILURES, StandIn
from tests.tools import free_port, is_listening, running, tool

ROUTES = {
    "triage": {"targets": ["d1", "hosted"], "escalate": {"below_confidence": 0.2, "to": "hosted"}},
    "hosted-first": {"targets": ["hosted", "d1"]},
    "shadowed": {"targets": ["d1"], "shadow": {"to": "hosted", "share": 0.5}},
}
TENANTS = {
    "support": {"weight": 3, "budget": {"usd": 50}},
    "shop": {"requests_per_minute": 100_000},
    "health": {"local_only": True},
    "bulk": {},
}
CLIENTS = ["support", "support", "shop", "shop", "health", "health", "bulk"]
MOST_MEMORY_GROWTH, MOST_DESCRIPTOR_GROWTH = 1.05, 16


class Faults:
    """Each method is one fault, and returns when it is over. The first front and backend are never replaced."""

    def __init__(self, layout, config, provider, store_port, stack):
        self._layout, self._config, self._provider = layout, config, provider
        self._store_port, self._stack, self._rng = store_port, stack, random.Random()
        self._store = self._start_store()
        self.all = [
            *(self.kill_worker, self.fail_provider, self.replace_backend, self.restart_store, self.stop_worker),
            *(self.reload, self.replace_front, self.kill_backend, self.fail_provider, self.replace_proxy),
        ]

    def kill_worker(self):
        self._lose_worker(signal.SIGKILL)

    def stop_worker(self):
        self._lose_worker(signal.SIGSTOP)

    def fail_provider(self):
        self._provider.fail(self._rng.choice([*FAILURES, "hang", "cut"]))
        time.sleep(7)
        self._provider.fail(None)

    def restart_store(self):
        self._store.kill()
        self._store.wait()
        time.sleep(4)
        self._store = self._start_store()

    def reload(self):
        """A bad file, and then one that gives every backend a new worker."""
        gateways = self._layout.gateways()
        for gateway in gateways:
            gateway.write_config("models: [")
        wait_until(lambda: all(gateway.metric("config_reload_failed") for gateway in gateways))
        self._config["models"]["d1"]["description"] = f"Version {self._rng.random()}"
        self._layout.reload(self._config)
        wait_until(lambda: not any(gateway.metric("config_reload_failed") for gateway in gateways))

    def replace_backend(self):
        self._layout.replace("backend", list(self._layout.pods["backend"])[1])

    def replace_front(self):
        self._layout.replace("front", list(self._layout.pods["front"])[1])

    def replace_proxy(self):
        self._layout.replace("proxy", next(iter(self._layout.pods["proxy"])))

    def kill_backend(self):
        self._layout.kill("backend", list(self._layout.pods["backend"])[1])

    def _lose_worker(self, number):
        backend = self._rng.choice(self._layout.gateways("backend"))
        lost = backend.metric("worker_restarts_total")
        for worker in psutil.Process(backend.process.pid).children():
            with suppress(ProcessLookupError):
                os.kill(worker.pid, number)
        wait_until(lambda: backend.metric("worker_restarts_total") > lost, "the loss to be seen")
        backend.wait_for_ready_workers(1)

    def _start_store(self):
        options = ["--bind", "127.0.0.1", "--port", self._store_port, "--save", ""]
        store = self._stack.enter_context(running(tool("valkey-server", "redis-server"), *options))
        wait_until(lambda: is_listening("127.0.0.1", self._store_port), "the store")
        return store


def footprint(layout):
    """Of the two gateways that live through the drill. And how many processes the whole layout has."""
    lasting = [psutil.Process(layout.gateways(kind)[0].process.pid) for kind in ("front", "backend")]
    return {
        "MB": round(sum(process.memory_info().rss for process in lasting) / 1e6, 1),
        "descriptors": sum(process.num_fds() for process in lasting),
        "processes": len(psutil.Process().children(recursive=True)),
    }


def leaks(samples):
    """The last third is held against the second, since the first warms the caches."""
    third = len(samples) // 3
    middle, last = (
        {name: max(each[name] for each in part) for name in samples[0]}
        for part in (samples[third:-third], samples[-third:])
    )
    print(f"at most, in the second third {middle} and in the last {last}")
    allowed = middle | {
        "MB": middle["MB"] * MOST_MEMORY_GROWTH,
        "descriptors": middle["descriptors"] + MOST_DESCRIPTOR_GROWTH,
    }
    return [f"{name} grew from {middle[name]} to {last[name]}" for name in last if last[name] > allowed[name]]


def inflict(faults, layout, provider, seconds):
    done, samples, deadline = Counter(), [], time.monotonic() + seconds
    while time.monotonic() < deadline or len(samples) < len(faults.all):
        fault = faults.all[len(samples) % len(faults.all)]
        fault()
        done[fault.__name__] += 1
        time.sleep(3)
        samples.append(footprint(layout))
        provider.seen.clear()
        for gateway in layout.gateways():
            gateway.log.clear()
    print(f"faults: {dict(done)}")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the requests")
    options = parser.parse_args()
    with ExitStack() as stack:
        provider, store_port = stack.enter_context(StandIn("liquid")), free_port()
        models = {"d1": {"source": tiny_model("lfm2-d1"), "threads": 1}, "hosted": provider.config()}
        with Gateway(models, environment=ENVIRONMENT) as quiet:
            traffic = Traffic(quiet, options.seed)
        tenants = {name: {"api_key_env": name.upper(), **limits} for name, limits in TENANTS.items()}
        store = {"url": f"redis://127.0.0.1:{store_port}"}
        config = {"models": models, "routes": ROUTES, "tenants": tenants, "store": store}
        layout = stack.enter_context(
            LargeLayout(config, ENVIRONMENT | {name.upper(): f"{name}-key" for name in TENANTS})
        )
        faults = Faults(layout, config, provider, store_port, stack)
        prometheus, started, stop = stack.enter_context(scraping(layout)), time.time(), threading.Event()
        with ThreadPoolExecutor(len(CLIENTS)) as pool:
            clients = [pool.submit(traffic.run_client, layout.url, name, ["d1", *ROUTES], stop) for name in CLIENTS]
            try:
                samples = inflict(faults, layout, provider, 60 * options.minutes)
            finally:
                stop.set()
        for client in clients:
            client.result()
        print(f"seed {options.seed}, {(time.time() - started) / 60:.1f} minutes: {dict(traffic.counts)}")
        print(f"the slowest request took {traffic.slowest_s:.1f} s")
        queries = list(panel_queries())
        empty = [f"no data for {name}" for name, query in queries if not series_of(prometheus, query, started)]
        fired = {each["alertname"] for each in series_of(prometheus, 'ALERTS{alertstate="firing"}', started)}
        print(f"{len(queries) - len(empty)} of {len(queries)} dashboard queries have data; alerts: {sorted(fired)}")
        problems = [*traffic.faults, *leaks(samples), *empty]
    sys.exit("\n".join([*problems[:30], f"{len(problems)} problems"]) if problems else print("no problems"))


if __name__ == "__main__":
    main()
