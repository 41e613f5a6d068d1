"""From a configuration to each GPU worker's settings, with a mock GPU check in place of the workers' interpreter."""

import shutil
import sys

import pytest
from msgspec.structs import replace

from decisiond.backends.pool.devices import Machine
from decisiond.backends.pool.local import LocalModel
from decisiond.blueprint import Blueprint
from decisiond.config.schema import Config
from decisiond.errors import StartupError
from decisiond.fleet import Fleet
from decisiond_worker.protocol.messages import ModelLoaded, RuntimeInfo
from decisiond_worker.protocol.types import ModelInfo

GIB = 2**30
MACHINE = Machine((0, 1), ("GPU-a", "GPU-b"), build_has_gpu=False, memory_bytes=64 * GIB)
MODEL_INFO = ModelInfo("", "", "", 1024, 0, 0, shares_state=True, joint_questions=False)


@pytest.fixture
def check_log(tmp_path, monkeypatch):
    """One line for each GPU check. The check passes for the file supported.gguf."""
    log, interpreter = tmp_path / "checks.log", tmp_path / "python"
    log.touch()
    interpreter.write_text(f'#!/bin/sh\nshift 3\necho "$*$TENANT_KEY" >> {log}\n[ "${{3##*/}}" = supported.gguf ]\n')
    interpreter.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(interpreter))
    monkeypatch.delenv("DECISIOND_WORKER_PYTHON", raising=False)
    return log


@pytest.fixture
def supported(d1_file, tmp_path, check_log):
    return {"source": str(shutil.copy(d1_file, tmp_path / "supported.gguf"))}


def resolve_config(models, previous=None, **settings):
    return Blueprint.draw(Config.model_validate({"models": models, **settings}), MACHINE, previous)


def get_worker_configs(blueprint):
    return {name: (launch.device, launch.load) for name in blueprint.seats for launch in blueprint.launches(name)}


def test_only_a_model_that_pytorch_supports_gets_a_gpu(supported, d1_file, check_log, monkeypatch):
    monkeypatch.setenv("TENANT_KEY", "secret")
    models = {"fast": supported, "slow": {"source": str(d1_file)}}
    workers = get_worker_configs(resolve_config(models, tenants={"a": {"api_key_env": "TENANT_KEY"}}))
    assert [(device, config.gpu) for device, config in workers.values()] == [("GPU-a", True), ("cpu", False)]
    assert check_log.read_text().splitlines()[0] == f"--has-gpu --model {supported['source']} --runtime auto"


def test_a_missing_gpu_is_reported_before_any_model_is_fetched(check_log):
    with pytest.raises(StartupError, match="asks for GPU 2"):
        resolve_config({"a": {"source": "./missing.gguf"}, "b": {"source": "./missing.gguf", "devices": [2]}})


def test_workers_divide_only_their_own_gpu(supported):
    first, second = (supported | {"devices": [index]} for index in (0, 1))
    models = {"a": first, "b": first, "c": second, "d": supported | {"devices": ["cpu"], "memory": GIB}}
    workers = get_worker_configs(resolve_config(models, memory_budget={1: 8 * GIB}))
    assert [config.gpu_memory_fraction for _, config in workers.values()] == [0.5, 0.5, 1, 1]
    assert [config.gpu_memory_share_bytes for _, config in workers.values()] == [
        None,
        None,
        pytest.approx(8 * GIB),
        None,
    ]


async def test_a_reload_neither_moves_nor_replaces_nor_checks_an_unchanged_model(supported, check_log):
    on_demand = supported | {"load": "on_demand"}
    fleet = Fleet(resolve_config({"old": on_demand}))
    try:
        old_model = fleet.current.models["old"]
        await fleet.move_to(resolve_config({"b": on_demand, "c": on_demand, "old": on_demand}, fleet.blueprint))
        assert fleet.current.models["old"] is old_model
    finally:
        await fleet.close()
    workers = get_worker_configs(fleet.blueprint)
    placements = {name: (device, config.gpu_memory_fraction) for name, (device, config) in workers.items()}
    assert placements == {"old": ("GPU-a", 0.5), "b": ("GPU-b", 1), "c": ("GPU-a", 0.5)}
    assert len(check_log.read_text().splitlines()) == 1


def create_model(settings):
    blueprint = resolve_config({"m": settings})
    arguments = (blueprint.config.models["m"], blueprint.files["m"], blueprint.sizes["m"], blueprint.launches("m"))
    return LocalModel("m", *arguments, on_demand=lambda: None)


async def test_the_loader_counts_measured_gpu_memory(supported):
    model = create_model(supported)
    estimated_bytes = model.tenancy(0).bytes_by_device["GPU-a"]
    load_result = ModelLoaded(MODEL_INFO, RuntimeInfo("llama.cpp", ""), 1, 1, 0)
    model.pool.supervisors[0].last_load_result = load_result
    assert model.tenancy(0).bytes_by_device["GPU-a"] < estimated_bytes
    model.pool.supervisors[0].last_load_result = replace(
        load_result, runtime=RuntimeInfo("torch", "", "fp16"), gpu_memory_bytes=7 * GIB
    )
    assert model.tenancy(0).bytes_by_device == {"GPU-a": 7 * GIB}


async def test_requesting_pytorch_or_a_precision_changes_the_fingerprint(supported):
    variants = [{}, {"runtime": "torch"}, {"precision": "fp32"}, {"precision": "bf16"}]
    fingerprints = [create_model(supported | variant).fingerprint for variant in variants]
    assert len(set(fingerprints)) == len(variants)
    assert create_model(supported | {"threads": 1, "runtime": "llama.cpp"}).fingerprint == fingerprints[0]
