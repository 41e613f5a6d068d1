"""The llama-server that belongs to our llama.cpp, built on first use, to compare with."""

import os
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.harness import GPUS, wait_until
from tests.models import llama_cpp_source
from tests.tools import free_port

_OFF = ("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI")


@dataclass(frozen=True)
class Server:
    url: str
    pid: int


def program() -> Path:
    """The one that LLAMA_SERVER names, or else our own build, which takes some minutes once."""
    if given := os.environ.get("LLAMA_SERVER"):
        return Path(given)
    source = llama_cpp_source()
    build = source.with_name(f"{source.name}-build")
    binary = build / "bin" / "llama-server"
    if not binary.exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-D{name}=OFF" for name in _OFF)]
        options += os.environ.get("CMAKE_ARGS", "").split()
        cmake = Path(sys.executable).with_name("cmake")
        subprocess.run([cmake, "-S", source, "-B", build, *options], check=True)
        subprocess.run([cmake, "--build", build, f"-j{os.cpu_count()}", "--target", "llama-server"], check=True)
    return binary


@contextmanager
def llama_server(model: Path, *options: str) -> Iterator[Server]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [program(), "-m", model, "--port", str(port), *options]
    # llama-server would otherwise spread the model over every GPU.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": GPUS.partition(",")[0]}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):

        def is_up() -> bool:
            assert process.poll() is None, (
                f"llama-server exited with status {process.returncode}: {Path(log.name).read_bytes()[-1000:]!r}"
            )
            try:
                urllib.request.urlopen(f"{url}/health").close()
            except OSError:
                return False
            return True

        try:
            wait_until(is_up, "llama-server")
            yield Server(url, process.pid)
        finally:
            process.kill()
