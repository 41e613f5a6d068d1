"""Writes a kit: all that `run` needs on a GPU host without a network, apart from this tree, PyTorch and CUDA.

The kit has llama.cpp's source until `--build` replaces it with the output of the `build` step. Archives that the
directory already has are kept, so delete one to write it again. The kit has none of this tree's code.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.offline import layout, python_bundle
from benchmarks.offline.archives import find_parts, remove_parts, write_archive
from benchmarks.offline.llama_source import copy_llama_source
from tests.models import llama_cpp_source, tiny_model, tiny_projector

MAX_TOTAL_BYTES = 64 * 2**20


def copy_models(target_directory: Path) -> None:
    for path in (tiny_model(layout.TINY_MODEL), tiny_projector(layout.TINY_MODEL)):
        shutil.copy(path, target_directory)
    script = Path(__file__).with_name("model_outline.py")
    subprocess.run(
        [sys.executable, "-P", script, llama_cpp_source(), target_directory, layout.TIMING_MODEL],
        env=os.environ | {"PYTHONPATH": str(layout.REPOSITORY / "tests" / "models")},
        check=True,
    )


def import_build(build_directory: Path, kit_directory: Path) -> None:
    parts = find_parts(build_directory, layout.LLAMA_BUILD)
    if not parts:
        raise SystemExit(f"--build: {build_directory} has no {layout.LLAMA_BUILD}.tar.xz.* from the `build` step")
    remove_parts(kit_directory, layout.LLAMA_BUILD)
    for part in parts:
        shutil.copyfile(part, kit_directory / part.name)


def select_archives(options: argparse.Namespace) -> dict[str, Callable[[Path], None]]:
    """Return the function that fills each archive's staging directory."""
    archives = {
        layout.PYTHON: python_bundle.copy_interpreter,
        layout.GATEWAY_PACKAGES: python_bundle.copy_gateway_packages,
        layout.LLAMA_BINDING: python_bundle.copy_llama_binding,
        layout.WORKER_PACKAGES: partial(
            python_bundle.install_worker_packages,
            requirements_file=options.worker_requirements,
            python_version=options.worker_python,
        ),
        layout.MODELS: copy_models,
    }
    if not find_parts(options.directory, layout.LLAMA_BUILD):
        archives[layout.LLAMA_SOURCE] = partial(copy_llama_source, llama_cpp_source())
    return archives


def check_size(kit_directory: Path) -> None:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=layout.REPOSITORY, text=True).split("\0")
    tree_files = [path for name in names if (path := layout.REPOSITORY / name).is_file()]
    sizes = {path.name: path.stat().st_size for path in sorted(kit_directory.iterdir())}
    sizes["this tree"] = sum(path.stat().st_size for path in tree_files)
    sizes["total"] = sum(sizes.values())
    for name, size in sizes.items():
        print(f"{size / 2**20:6.1f} MiB  {name}")
    if sizes["total"] >= MAX_TOTAL_BYTES:
        raise SystemExit(f"The kit and this tree must be under {MAX_TOTAL_BYTES} bytes, but are {sizes['total']}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="pack", description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--build", type=Path, metavar="DIRECTORY", help="the output directory of the `build` step")
    parser.add_argument("--worker-python", default="3.12", metavar="VERSION", help="the host's (default: %(default)s)")
    parser.add_argument(
        "--worker-requirements",
        type=Path,
        default=Path(__file__).with_name("worker-requirements.txt"),
        metavar="FILE",
        help="the packages that a worker needs and the host lacks",
    )
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    if options.build:
        import_build(options.build, options.directory)
    archives = select_archives(options)
    if layout.LLAMA_SOURCE not in archives:
        remove_parts(options.directory, layout.LLAMA_SOURCE)
    for name, fill_directory in archives.items():
        if not find_parts(options.directory, name):
            with tempfile.TemporaryDirectory() as staging_directory:
                fill_directory(Path(staging_directory))
                write_archive(Path(staging_directory), options.directory, name)
    check_size(options.directory)


if __name__ == "__main__":
    main()
