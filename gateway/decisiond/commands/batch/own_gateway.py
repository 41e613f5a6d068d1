"""A gateway for one run. As a program, this is `decisiond serve` that ends when its standard input does."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from decisiond.errors import StartupError

_FIXED_OPTIONS = ("--host", "127.0.0.1", "--port", "0", "--log-format", "json")


@contextmanager
def own_gateway(serve_arguments: Sequence[str]) -> Iterator[str]:
    """Gives its URL once it is ready."""
    command = [sys.executable, "-P", "-m", __name__, *_FIXED_OPTIONS, *serve_arguments]
    # The kernel closes our end of the pipe however we die. In a session of its own, it leaves Ctrl-C to us.
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    assert process.stderr
    try:
        url = _url_when_ready(process.stderr)
        # A log that nobody reads would fill its pipe and stop the gateway.
        threading.Thread(target=deque, args=(process.stderr, 0), daemon=True).start()
        yield url
    finally:
        process.kill()
        process.wait()


def _url_when_ready(log: Iterator[str]) -> str:
    for line in log:
        if not line.startswith('{"time"'):
            print(line, end="", file=sys.stderr)
        elif (entry := json.loads(line))["event"] == "ready":
            return str(entry["url"])
    raise StartupError("the model did not start")


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    from decisiond.cli import main

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.exit(main(["serve", *sys.argv[1:]]))
