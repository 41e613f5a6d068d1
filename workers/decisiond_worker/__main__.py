"""A worker process. The gateway starts it with one end of a socket pair."""

import argparse
import ctypes
import gc
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable

from decisiond_worker.errors import ModelError
from decisiond_worker.protocol.messages import HEARTBEAT_INTERVAL_S, Heartbeat, LoadFailed, WorkerConfig
from decisiond_worker.server.channel import Channel, GatewayDisconnectedError
from decisiond_worker.server.tracebacks import describe_error

_PR_SET_PDEATHSIG = 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m decisiond_worker", description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--socket", type=int, metavar="FD")
    mode.add_argument("--has-gpu", action="store_true", help="exit with 0 if --runtime can run --model on a GPU")
    parser.add_argument("--model", metavar="PATH", help="without it, only llama.cpp is considered")
    parser.add_argument("--runtime", choices=["auto", "llama.cpp", "torch"], default="auto")
    arguments = parser.parse_args()
    if arguments.has_gpu:
        from decisiond_worker.server.loading import can_use_gpu

        sys.exit(0 if can_use_gpu(arguments.model, arguments.runtime) else 1)

    if sys.platform == "linux":
        # A closed socket ends a running worker. This also ends one that is stopped or stuck.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A service manager signals every process of the service, and the gateway needs its workers while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel = Channel(arguments.socket)
    _run_then_exit(lambda: _serve(channel))


def _serve(channel: Channel) -> None:
    config = channel.receive_message()
    if not isinstance(config, WorkerConfig):
        raise TypeError(f"The first message must be WorkerConfig, got {type(config).__name__}")
    if config.cores and sys.platform == "linux":
        os.sched_setaffinity(0, config.cores)
    _start_thread(lambda: _send_heartbeats(channel))

    # Imported only now, so that the threads which these libraries start inherit the affinity.
    from decisiond_worker.server.loading import load_model
    from decisiond_worker.server.loop import BatchLoop

    try:
        model = load_model(config)
    except ModelError as error:
        channel.send_messages(LoadFailed(str(error)))
        return
    # So that no garbage collection scans the libraries and the vocabulary again while the device waits.
    gc.freeze()
    # Loading leaves megabytes free in the heap, which glibc would keep.
    if trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim_heap(0)
    channel.send_messages(Heartbeat(_get_peak_resident_bytes()), model.message)
    BatchLoop(channel, model.family, model.scheduler, model.runner).run(_start_thread)


def _send_heartbeats(channel: Channel) -> None:
    while True:
        channel.send_messages(Heartbeat(_get_peak_resident_bytes()))
        time.sleep(HEARTBEAT_INTERVAL_S)


def _get_peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _start_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=_run_then_exit, args=(function,), daemon=True).start()


def _run_then_exit(function: Callable[[], None]) -> None:
    """A worker with a thread missing would look alive, so the end of any thread ends the process."""
    try:
        function()
    except GatewayDisconnectedError:
        pass
    except BaseException as error:
        is_own_error = type(error).__module__.startswith("decisiond_worker")
        message = f": {error}" if is_own_error or isinstance(error, ImportError | OSError) else ""
        print(describe_error(error) + message, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
