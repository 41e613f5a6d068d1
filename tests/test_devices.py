import os
import sys
from unittest.mock import Mock

import pytest

from decisiond.backends.pool.devices import Machine, Seat, assign_seats, visible_gpus
from decisiond.backends.pool.machine import cpu_quota, inspect_machine
from decisiond.config.schema import ModelConfig
from decisiond.errors import StartupError

A, B, C = "GPU-aa11", "GPU-aa22", "GPU-cc33"


def seats(machine, check_gpu_support=lambda name: False, current_gpus=(), **models):
    configs = {name: ModelConfig(source="demo", **fields) for name, fields in models.items()}
    return assign_seats(configs, machine, check_gpu_support, dict(current_gpus))


def devices(machine, **models):
    return [seat.device for pool in seats(machine, **models).values() for seat in pool]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, (A, B, C)),
        ("", ()),
        ("-1", ()),
        ("2, 0", (C, A)),
        ("0,2,-1,1", (A, C)),
        ("1,7,0", (B,)),
        ("0,1,0", ()),
        (f"GPU-c,{B}", (C, B)),
        ("GPU-aa,2", ()),
        ("MIG-1234,MIG-5678", ("MIG-1234", "MIG-5678")),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(selection, expected):
    assert visible_gpus({0: A, 1: B, 2: C}, selection) == expected


def test_a_worker_sees_only_its_own_gpu():
    pool = seats(Machine(tuple(range(8)), (C, A)), m={"devices": [1, 0, "cpu"]})["m"]
    assert pool == [Seat(A, (), 4), Seat(C, (), 4), Seat(None, tuple(range(8)), 8)]
    base = {"CUDA_VISIBLE_DEVICES": "2,0", "LANG": "C"}
    assert [seat.environment(base) for seat in pool] == [base | {"CUDA_VISIBLE_DEVICES": own} for own in (A, C, "")]


@pytest.mark.parametrize("gpus", [(), (A,)])
def test_a_missing_gpu_is_an_error(gpus):
    with pytest.raises(StartupError, match=r"'m' asks for GPU 1.*CUDA_VISIBLE_DEVICES"):
        seats(Machine((0,), gpus, build_has_gpu=True), m={"devices": [1]})


def test_models_with_no_devices_spread_over_the_emptiest_gpus():
    machine = Machine((0,), (A, B, C), build_has_gpu=True)
    assert devices(machine, a={}, b={"devices": [0]}, c={}, d={}) == [B, A, C, A]


def test_only_a_gpu_that_the_build_wastes_is_warned_of(caplog):
    assert devices(Machine((0,)), m={}) == ["cpu"]
    assert not caplog.records
    assert devices(Machine((0,), (A,)), m={}) == ["cpu"]
    assert "GGML_CUDA" in caplog.text and "decisiond[torch]" in caplog.text


@pytest.mark.parametrize("is_supported", [True, False])
@pytest.mark.parametrize(
    ("gpus", "build_has_gpu", "settings", "expected_without_check"),
    [
        ((), False, {"runtime": "torch"}, "cpu"),
        ((A,), False, {"devices": [0]}, A),
        ((A,), False, {"runtime": "llama.cpp"}, "cpu"),
        ((A,), True, {"runtime": "llama.cpp"}, A),
        ((A,), True, {}, A),
        ((A,), False, {}, None),
        ((A,), True, {"runtime": "torch"}, None),
        ((A,), True, {"precision": "fp32"}, None),
    ],
)
def test_a_model_is_checked_only_if_llama_cpp_does_not_decide_its_device(
    gpus, build_has_gpu, settings, expected_without_check, is_supported
):
    check = Mock(return_value=is_supported)
    (device,) = devices(Machine((0,), gpus, build_has_gpu), check_gpu_support=check, m=settings)
    assert device == (expected_without_check or (A if is_supported else "cpu"))
    assert check.call_count == (0 if expected_without_check else 1)


def test_a_running_model_keeps_its_gpu_and_a_new_one_avoids_it():
    assert devices(Machine((0,), (A, B), build_has_gpu=True), current_gpus={"old": A}, new={}, old={}) == [B, A]


@pytest.mark.parametrize(
    ("cores", "quota", "threads", "expected"),
    [
        ((2, 3, 6, 7), None, [None], [((2, 3, 6, 7), 4)]),
        ((2, 3, 6, 7), None, [1], [((2, 3, 6, 7), 1)]),
        ((2, 3, 6, 7), None, [None, None], [((2, 3), 2), ((6, 7), 2)]),
        ((0, 1, 2), None, [None, None], [((0, 1), 2), ((2,), 1)]),
        ((0, 1), None, [None] * 3, [((0,), 1), ((1,), 1), ((0,), 1)]),
        ((0, 1, 2, 3), None, [None, 3], [((0,), 1), ((1, 2, 3), 3)]),
        ((0, 1, 2, 3), None, [3, 3], [((0, 1, 2), 3), ((0, 1, 3), 3)]),
        ((0, 1), None, [8], [((0, 1), 8)]),
        ((0, 1, 2, 3), 2.5, [None], [((0, 1, 2, 3), 2)]),
        ((0, 1, 2, 3), 0.5, [None, None], [((0, 1), 1), ((2, 3), 1)]),
        ((0, 1, 2, 3, 4, 5), 4, [3, None], [((0, 1, 2), 3), ((3, 4, 5), 1)]),
    ],
)
def test_cpu_workers_of_all_models_share_the_cores(cores, quota, threads, expected):
    pools = seats(Machine(cores, cpu_quota=quota), **{f"m{i}": {"threads": count} for i, count in enumerate(threads)})
    assert [(seat.cores, seat.threads) for (seat,) in pools.values()] == expected


def test_without_affinity_workers_still_divide_the_threads():
    assert seats(Machine((0, 1, 2, 3), can_pin=False), m={"devices": ["cpu"] * 2}) == {"m": [Seat(None, (), 2)] * 2}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "400000 100000"}, 1.5),
        ("0::/pod", {"other/cpu.max": "100000 100000"}, None),
        ("2:cpu,cpuacct:/docker/1\n0::/", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path / "membership", tmp_path) == expected


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.parametrize("status", [0, 1])
def test_the_machine_has_the_gpus_that_the_gateway_was_given(install, monkeypatch, status):
    install("nvidia-smi", f"echo '0, {A}'; echo '1, {B}'; echo '2, {C}'")
    install("python", f'shift 2; [ "$*" = "decisiond_worker --has-gpu" ] && exit {status}')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    machine = inspect_machine()
    assert (machine.gpus, machine.build_has_gpu) == ((C, B), status == 0)
    assert 1 <= len(machine.cores) <= os.cpu_count()


def test_an_absent_or_broken_driver_means_no_gpus(install, caplog):
    assert inspect_machine().gpus == ()
    assert not caplog.records
    install("nvidia-smi", "exit 9")
    assert inspect_machine().gpus == ()
    assert "nvidia-smi failed" in caplog.text
