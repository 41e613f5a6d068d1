"""DECISIOND_WORKER_PYTHON: the interpreter of worker subprocesses."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

import decisiond_worker
from tests.harness import Gateway

QUESTIONS = {"q": {"type": "noul", "instructions": "Is it late?"}}


@pytest.fixture
def empty_python(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    return tmp_path / "venv" / "bin" / "python"


def get_site_packages(python):
    return next(python.parent.parent.glob("lib/python*/site-packages"))


def start_gateway(model_file, python):
    environment = {"DECISIOND_WORKER_PYTHON": str(python)}
    return Gateway({"d1": {"source": model_file, "threads": 1}}, environment=environment)


def test_workers_run_this_release_in_an_interpreter_that_has_another_one(d1_file, empty_python):
    site_packages = get_site_packages(empty_python)
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (site_packages / "decisiond_worker.py").write_text("raise SystemExit('another release')")
    with start_gateway(d1_file, empty_python) as gateway:
        assert gateway.ask("It is midnight.", QUESTIONS).status == 200
        assert [psutil.Process(pid).cmdline()[0] for pid in gateway.worker_pids()] == [str(empty_python)]


def test_the_launcher_exposes_only_the_worker_package(tmp_path):
    package = tmp_path / "site-packages" / "decisiond_worker"
    package.mkdir(parents=True)
    for name in ("__init__.py", "launcher.py"):
        shutil.copy(Path(decisiond_worker.__file__).with_name(name), package)
    (package / "report.py").write_text("import json, sys; print(json.dumps([sys.argv[1:], sys.path]))")
    command = [sys.executable, "-P", package / "launcher.py", "decisiond_worker.report", "--flag"]
    arguments, search_path = json.loads(subprocess.check_output(command))
    assert arguments == ["--flag"]
    assert not [directory for directory in search_path if Path(directory).is_relative_to(tmp_path)]


def test_a_missing_interpreter_is_a_startup_error(d1_file, tmp_path):
    error = start_gateway(d1_file, tmp_path / "python").startup_error()
    assert f"DECISIOND_WORKER_PYTHON={tmp_path / 'python'} is not an executable file" in error


def test_missing_dependencies_are_reported_with_the_install_command(d1_file, empty_python):
    error = start_gateway(d1_file, empty_python).startup_error()
    assert "No module named" in error and f"{empty_python} -m pip install -r " in error
    assert "llama-cpp-python==" in Path(error.split()[-1]).read_text()


def test_another_version_of_the_llama_cpp_binding_is_a_startup_error(d1_file, empty_python):
    metadata = get_site_packages(empty_python) / "llama_cpp_python-0.3.1.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: llama_cpp_python\nVersion: 0.3.1\n")
    assert "got 0.3.1" in start_gateway(d1_file, empty_python).startup_error()
