"""Copies this interpreter and installed packages into a staging directory, without what only a developer needs."""

import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

GATEWAY_DISTRIBUTIONS = ("decisiond", "psutil", "pytest", "pytest-asyncio")
# These convert checkpoints, download models or share budgets, which no step does.
UNUSED_DISTRIBUTIONS = {"hf-xet", "protobuf", "redis", "safetensors", "sentencepiece"}
BINDING_DISTRIBUTION = "llama-cpp-python"
UNUSED_STANDARD_LIBRARY = (
    *("__pycache__", "site-packages", "config-*", "test", "idlelib", "ensurepip", "pydoc_data", "turtledemo"),
    *("tkinter", "_tkinter*", "_test*", "_ctypes_test*", "_xx*", "xx*", "_curses*"),
)
UNUSED_PACKAGE_FILES = (
    *("../*", "*.pth", "*.pyc", "*.pyi", "*.pyx", "*.pxd", "*.a", "*.c", "*.h", "*/tests/*"),
    *("llama_cpp/lib/*", "lib/*", "lib64/*", "include/*", "bin/*", "PIL/_avif*", "pillow.libs/libavif*"),
)


def copy_interpreter(target_directory: Path) -> None:
    """Copy the interpreter as `bin/python`, with its standard library and the shared libraries in its prefix."""
    prefix = Path(sys.base_prefix).resolve()
    standard_library = Path(sysconfig.get_path("stdlib")).resolve()
    executable = Path(sys.executable).resolve()
    library_directory = target_directory / "lib"
    copied_library = library_directory / standard_library.name
    shutil.copytree(standard_library, copied_library, ignore=shutil.ignore_patterns(*UNUSED_STANDARD_LIBRARY))
    (target_directory / "bin").mkdir()
    shutil.copy(executable, target_directory / "bin" / "python")
    extensions = list(copied_library.glob("lib-dynload/*.so"))
    originals = [standard_library / path.relative_to(copied_library) for path in extensions]
    dependencies = subprocess.check_output(["ldd", executable, *originals], text=True)
    for library in map(Path, set(re.findall(r"=> (/\S+)", dependencies))):
        if library.resolve().is_relative_to(prefix):
            shutil.copy(library, library_directory / library.name)
    _strip_binaries([target_directory / "bin" / "python", *extensions, *library_directory.glob("*.so*")])


def copy_gateway_packages(target_directory: Path) -> None:
    for name in _resolve_dependencies(GATEWAY_DISTRIBUTIONS) - {BINDING_DISTRIBUTION}:
        _copy_distribution(name, target_directory)
    # A wheel that bundles libraries has had its ELF headers rewritten, and `strip` can corrupt those.
    _strip_binaries(
        path
        for path in target_directory.glob("*/**/*.cpython-*.so")
        if path.relative_to(target_directory).parts[0] not in ("numpy", "PIL")
    )


def copy_llama_binding(target_directory: Path) -> None:
    """Copy the pure Python part of llama-cpp-python, which both interpreters import."""
    _copy_distribution(BINDING_DISTRIBUTION, target_directory)


def install_worker_packages(target_directory: Path, requirements_file: Path, python_version: str) -> None:
    lines = (line.partition("#")[0].strip() for line in requirements_file.read_text().splitlines())
    requirements = [
        str(requirement) if requirement.specifier else f"{requirement.name}=={metadata.version(requirement.name)}"
        for requirement in map(Requirement, filter(None, lines))
    ]
    install_wheels(target_directory, "--python-version", python_version, *requirements)


def install_wheels(target_directory: Path | str, *arguments: str) -> None:
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", "--root-user-action=ignore"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", target_directory, *arguments], check=True
    )


def _resolve_dependencies(names: Iterable[str]) -> set[str]:
    resolved, pending = set(), list(names)
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in resolved and name not in UNUSED_DISTRIBUTIONS:
            resolved.add(name)
            pending += (
                requirement.name
                for requirement in map(Requirement, metadata.requires(name) or ())
                if not requirement.marker or requirement.marker.evaluate({"extra": ""})
            )
    return resolved


def _copy_distribution(name: str, target_directory: Path) -> None:
    for file in metadata.files(name):
        if not any(fnmatch(str(file), pattern) for pattern in UNUSED_PACKAGE_FILES):
            (target_directory / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), target_directory / file)


def _strip_binaries(paths: Iterable[Path]) -> None:
    subprocess.run(["strip", "--strip-unneeded", *paths], check=True)
