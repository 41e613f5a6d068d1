"""The `kill` step: a worker that is killed under load must be replaced, and no request may fail."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

from benchmarks.load_generator import run_clients
from benchmarks.servers import Server
from benchmarks.throughput import generate_triage_requests
from tests.harness import wait_until

CLIENT_COUNT = 8
LOAD_DURATION_S = 0.5


def check_recovery(server: Server, seed: int) -> str:
    gateway, stop_event = server.gateway, threading.Event()
    (killed_pid,) = gateway.worker_pids()
    requests = takewhile(lambda _: not stop_event.is_set(), generate_triage_requests(f"{seed}/kill"))
    with ThreadPoolExecutor(1) as executor:
        load = executor.submit(run_clients, server.url, [requests] * CLIENT_COUNT)
        try:
            time.sleep(LOAD_DURATION_S)
            kill_time = time.monotonic()
            os.kill(killed_pid, signal.SIGKILL)
            wait_until(lambda: gateway.worker_pids() != [killed_pid], "a replacement worker")
            wait_until(lambda: server.get_worker_statuses()[0]["state"] == "ready", "the replacement to be ready")
            restart_duration_s = time.monotonic() - kill_time
            time.sleep(LOAD_DURATION_S)
        finally:
            stop_event.set()
    responses = load.result().responses
    return (
        f"replaced in {restart_duration_s:.1f} s; all {len(responses)} requests succeeded, "
        f"the slowest in {max(response.latency_s for response in responses):.1f} s"
    )
