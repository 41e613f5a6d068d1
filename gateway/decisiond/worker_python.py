"""The interpreter that runs every subprocess of the worker package."""

import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from decisiond.errors import StartupError

WORKER_PYTHON_VARIABLE = "DECISIOND_WORKER_PYTHON"
_CHECK_TIMEOUT_S = 120


def build_worker_command(module: str, *arguments: str) -> list[str]:
    """Return the equivalent of `python -m module arguments`, which runs this installation's `decisiond_worker`."""
    # Without -P, the launcher's directory would be on sys.path, and its modules could shadow top-level ones.
    return [_find_interpreter(), "-P", str(_find_package_file("launcher.py")), module, *arguments]


@cache
def check_worker_python() -> None:
    """Raise StartupError if DECISIOND_WORKER_PYTHON is set to an interpreter that cannot run a worker."""
    if not os.environ.get(WORKER_PYTHON_VARIABLE):
        return
    command = build_worker_command("decisiond_worker.environment_check")
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_CHECK_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"{WORKER_PYTHON_VARIABLE}={command[0]} failed to run: {error}") from None
    if result.returncode:
        install_command = [command[0], "-m", "pip", "install", "-r", str(_find_package_file("requirements.txt"))]
        raise StartupError(
            f"{WORKER_PYTHON_VARIABLE}={command[0]} cannot run a worker ({describe_failure(result)}); it must be "
            f"Python 3.12 or later, with the worker's dependencies: {shlex.join(install_command)}"
        )


def describe_failure(result: subprocess.CompletedProcess[str]) -> str:
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"


def _find_interpreter() -> str:
    if not (name := os.environ.get(WORKER_PYTHON_VARIABLE)):
        return sys.executable
    if not (path := shutil.which(name)):
        raise StartupError(
            f"{WORKER_PYTHON_VARIABLE}={name} is not an executable file or a command on PATH; "
            "set it to a Python interpreter, or unset it"
        )
    # Symbolic links are not resolved, since a virtual environment's interpreter is one.
    return str(Path(path).absolute())


def _find_package_file(name: str) -> Path:
    spec = find_spec("decisiond_worker")
    assert spec and spec.origin
    return Path(spec.origin).with_name(name)
