"""The worker package on Python 3.12, in the environment that `.ci/create-worker-environment` creates."""

import subprocess
from pathlib import Path

import psutil
import pytest

import decisiond_worker
from decisiond_worker.environment_check import list_modules
from tests.harness import Gateway
from tests.models import tiny_model, tiny_projector
from tests.models.cache import CACHE
from tests.test_conformance import EXPECTED, answered, assert_conforms, request
from tests.tools import tool

PACKAGE_DIRECTORY = Path(decisiond_worker.__file__).parent
# A causal model with images, a bidirectional one with audio, and one with joint questions.
FAMILIES = ("lfm2-d1", "lfm2-d1-omni", "nimble")


@pytest.fixture
def python(monkeypatch):
    path = tool(str(CACHE / "python3.12" / "bin" / "python3.12"))
    monkeypatch.setenv("DECISIOND_WORKER_PYTHON", path)
    return path


def test_every_module_imports_and_those_that_need_pytorch_compile(python, tmp_path):
    modules = list(list_modules(PACKAGE_DIRECTORY, "decisiond_worker", frozenset({"torch"})))
    assert "decisiond_worker.convert.flan_t5" in modules
    script = f"import sys, {', '.join(modules)}; print(sys.version)"
    assert subprocess.check_output([python, "-c", script], cwd=PACKAGE_DIRECTORY.parent, text=True).startswith("3.12.")
    compile_command = [python, "-X", f"pycache_prefix={tmp_path}", "-m", "compileall", "-q", PACKAGE_DIRECTORY]
    subprocess.run(compile_command, check=True)


def test_recorded_conformance_cases(python):
    models = {
        family: {"source": tiny_model(family), "projector": tiny_projector(family), "threads": 1} for family in FAMILIES
    }
    with Gateway(models) as gateway:
        assert {psutil.Process(pid).cmdline()[0] for pid in gateway.worker_pids()} == {python}
        for family in FAMILIES:
            for name in answered(family):
                assert_conforms(EXPECTED[family][name], gateway.post(request(family, name)))
