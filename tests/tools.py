"""Programs that are not Python packages. `.ci/run` installs those that the tests need."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.models.cache import CACHE

_PLACES = [str(CACHE / "tools" / "bin"), str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]


def tool(*names):
    """The first that is installed. Without any, a test is skipped, or fails where REQUIRE_TOOLS is set."""
    found = next(filter(None, (shutil.which(name, path=os.pathsep.join(_PLACES)) for name in names)), None)
    if found is None:
        (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"{' or '.join(names)} is not installed")
    return found


def run(name, *arguments, **options):
    result = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@contextmanager
def running(*command, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet | options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


def is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
