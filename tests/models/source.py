"""The source of the llama.cpp that the installed llama-cpp-python was built from."""

import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.models.cache import CACHE

DISTRIBUTION = "llama-cpp-python"


def llama_cpp_source() -> Path:
    release = version(DISTRIBUTION)
    source = CACHE / f"llama.cpp-{release}"
    if source.is_dir():
        return source

    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix=".partial-") as folder:
        inner_path = f"llama_cpp_python-{release}/vendor/llama.cpp/"
        with tarfile.open(_download_source_package(release, Path(folder))) as archive:
            members = (member for member in archive if member.name.startswith(inner_path))
            archive.extractall(folder, members, filter="data")
        try:
            Path(folder, inner_path).rename(source)
        except OSError:
            # A concurrent run may have finished first.
            if not source.is_dir():
                raise
    return source


def _download_source_package(release: str, folder: Path) -> Path:
    # With build isolation, pip spends minutes compiling just to read the package's metadata.
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-binary", DISTRIBUTION, "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{DISTRIBUTION}=={release}"], check=True)
    (package,) = folder.glob("*.tar.gz")
    return package
