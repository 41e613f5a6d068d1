"""Usage: python -P launcher.py MODULE [ARGUMENT...]

Run MODULE as `python -m` does, with `decisiond_worker` imported from this file's directory. The parent directory stays
off `sys.path`: it can be the gateway's site-packages, whose extension modules are built for another Python version.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

_PACKAGE_NAME = "decisiond_worker"


def _import_package() -> None:
    spec = importlib.util.spec_from_file_location(_PACKAGE_NAME, Path(__file__).with_name("__init__.py"))
    assert spec and spec.loader
    package = sys.modules[_PACKAGE_NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "__main__":
    _import_package()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
