"""Exit with status 0 if this interpreter can run a worker. Otherwise the last line of stderr gives the reason."""

import importlib
import importlib.metadata
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MIN_PYTHON_VERSION = (3, 12)
# A worker can serve without the dependencies of these subpackages.
_OPTIONAL_PACKAGES = frozenset({"convert", "torch"})
_PACKAGE_DIRECTORY = Path(__file__).parent


def list_modules(directory: Path, package: str, excluded_names: frozenset[str] = frozenset()) -> Iterator[str]:
    for module in pkgutil.iter_modules([str(directory)]):
        if module.name not in excluded_names:
            yield (name := f"{package}.{module.name}")
            if module.ispkg:
                yield from list_modules(directory / module.name, name, excluded_names)


def main() -> None:
    if sys.version_info < _MIN_PYTHON_VERSION:
        sys.exit(f"Python {sys.version.split()[0]} is too old")
    requirements = (_PACKAGE_DIRECTORY / "requirements.txt").read_text("utf-8")
    for distribution, pinned_version in re.findall(r"^([\w-]+)==(\S+)", requirements, re.MULTILINE):
        # A missing distribution fails its import below.
        with suppress(importlib.metadata.PackageNotFoundError):
            installed_version = importlib.metadata.version(distribution)
            if installed_version.partition("+")[0] != pinned_version:
                sys.exit(f"{distribution} must be version {pinned_version}, got {installed_version}")
    for name in list_modules(_PACKAGE_DIRECTORY, "decisiond_worker", _OPTIONAL_PACKAGES):
        importlib.import_module(name)


if __name__ == "__main__":
    main()
