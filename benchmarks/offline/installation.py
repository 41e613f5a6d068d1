"""Unpacks a kit, and writes the launchers `bin/gateway-python` and `bin/worker-python`, which set its environment."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.offline import layout
from benchmarks.offline.archives import extract_archive, read_parts


@dataclass(frozen=True)
class Installation:
    directory: Path

    @property
    def gateway_python(self) -> Path:
        return self.directory / "bin" / "gateway-python"

    @property
    def worker_python(self) -> Path:
        return self.directory / "bin" / "worker-python"

    def install_kit(self, kit_directory: Path) -> None:
        (self.directory / "bin").mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(len(layout.ARCHIVES)) as executor:
            list(executor.map(lambda name: self.install_archive(kit_directory, name), layout.ARCHIVES))
        variables = self._build_environment()
        for launcher, interpreter, packages in (
            (self.gateway_python, self.directory / layout.PYTHON / "bin" / "python", layout.GATEWAY_PACKAGES),
            (self.worker_python, sys.executable, layout.WORKER_PACKAGES),
        ):
            import_paths = [layout.REPOSITORY / name for name in (".", "gateway", "workers")]
            import_paths += [self.directory / packages, self.directory / layout.LLAMA_BINDING]
            _write_launcher(launcher, interpreter, variables | {"PYTHONPATH": _join_paths(import_paths)})

    def install_archive(self, kit_directory: Path, name: str) -> None:
        """Unpack the archive `name`, unless the kit lacks it or the same bytes are already unpacked."""
        compressed = read_parts(kit_directory, name)
        digest, digest_file = hashlib.sha256(compressed).hexdigest(), self.directory / f"{name}.sha256"
        if not compressed or (digest_file.exists() and digest_file.read_text() == digest):
            return
        digest_file.unlink(missing_ok=True)
        shutil.rmtree(self.directory / name, ignore_errors=True)
        extract_archive(compressed, self.directory / name)
        digest_file.write_text(digest)

    def _build_environment(self) -> dict[str, str]:
        llama_directory = self.directory / layout.LLAMA_BUILD
        gpu_uuid = next(iter(query_gpus("uuid")), "")
        # A worker loads both llama.cpp and PyTorch, which must get the same cuBLAS: the one that PyTorch came with.
        library_paths = [*(path / "lib" for path in find_cuda_wheel_directories()), os.environ.get("LD_LIBRARY_PATH")]
        return {
            "DECISIOND_WORKER_PYTHON": str(self.worker_python),
            "LLAMA_CPP_LIB_PATH": str(llama_directory),
            "MTMD_CPP_LIB": str(llama_directory),
            "LLAMA_SERVER": str(llama_directory / "llama-server"),
            "LD_LIBRARY_PATH": _join_paths([llama_directory, *filter(None, library_paths)]),
            "TEST_MODEL_DIRECTORY": str(self.directory / layout.MODELS),
            "TEST_GPUS": gpu_uuid,
            "PYTHONUNBUFFERED": "1",
        }


def query_gpus(fields: str) -> list[str]:
    """Return one line of comma-separated `fields` for each GPU."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True).splitlines()


def find_cuda_wheel_directories() -> list[Path]:
    """Return the directories, each with `include` and `lib`, in which this interpreter's wheels have put cuBLAS."""
    libraries = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libcublas.so.*")
    return [library.parents[1] for library in libraries]


def _join_paths(paths: list) -> str:
    return os.pathsep.join(map(str, paths))


def _write_launcher(path: Path, interpreter: Path | str, variables: dict[str, str]) -> None:
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    path.write_text(f'#!/bin/sh\n{exports}exec {shlex.quote(str(interpreter))} "$@"\n')
    path.chmod(0o755)
