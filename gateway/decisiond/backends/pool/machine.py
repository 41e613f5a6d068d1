"""Finds out which GPUs, cores and memory this process may use."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from decisiond.backends.pool.devices import Machine, visible_gpus
from decisiond.sources import ModelFiles
from decisiond.worker_python import build_worker_command

# A broken driver can hang any program that asks it something.
DRIVER_TIMEOUT_S = 60

log = logging.getLogger("decisiond")
_gpu_support_cache: dict[tuple[object, str], bool] = {}


def inspect_machine() -> Machine:
    gpus = visible_gpus(_installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    can_pin = hasattr(os, "sched_getaffinity")
    membership, mount = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
    return Machine(
        cores=tuple(sorted(os.sched_getaffinity(0)) if can_pin else range(os.cpu_count() or 1)),
        gpus=gpus,
        build_has_gpu=bool(gpus) and _run_gpu_check([], os.environ),
        cpu_quota=cpu_quota(membership, mount),
        can_pin=can_pin,
        memory_bytes=memory_limit(membership, mount, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")),
    )


def check_gpu_support(files: ModelFiles, runtime: str, environment: Mapping[str, str]) -> bool:
    """Return True if `runtime` can run the model on a GPU. The first call for a version of `files` takes seconds."""
    key = (files.stamp(), runtime)
    if key not in _gpu_support_cache:
        _gpu_support_cache[key] = _run_gpu_check(["--model", str(files.model), "--runtime", runtime], environment)
    return _gpu_support_cache[key]


def cpu_quota(membership: Path, mount: Path) -> float | None:
    """The tightest quota, in cores, on this process's cgroup and its ancestors."""
    limits = _limits(membership, mount, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((quota_us / period_us for quota_us, period_us in limits), default=None)


def memory_limit(membership: Path, mount: Path, installed_bytes: int) -> int:
    return min(
        [installed_bytes, *(size for (size,) in _limits(membership, mount, "memory", ["memory.limit_in_bytes"]))]
    )


def _limits(membership: Path, mount: Path, controller: str, version_1_files: list[str]) -> Iterator[list[int]]:
    """The numbers of each limit that is set, from this process's cgroup up."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, files = mount, [f"{controller}.max"]
        elif controller in controllers.split(","):
            root, files = mount / controller, version_1_files
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            # A container may see its own group at the root, and the levels that its name implies are then absent.
            with suppress(OSError):
                words = " ".join((root / level / file).read_text() for file in files).split()
                if words[0] not in ("max", "-1"):
                    yield list(map(int, words))


def _installed_gpus() -> dict[int, str]:
    if not shutil.which("nvidia-smi"):
        return {}
    command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=DRIVER_TIMEOUT_S).stdout
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("no GPU is used, because nvidia-smi failed; run it to see why (%s)", error)
        return {}
    return {int(index): uuid for index, uuid in re.findall(r"^(\d+), *(GPU-\S+)", listing, re.MULTILINE)}


def _run_gpu_check(arguments: Sequence[str], environment: Mapping[str, str]) -> bool:
    # Only a worker may load llama.cpp or PyTorch.
    command = build_worker_command("decisiond_worker", "--has-gpu", *arguments)
    try:
        return subprocess.run(command, env=environment, capture_output=True, timeout=DRIVER_TIMEOUT_S).returncode == 0
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("the GPU check failed: %s", error)
        return False
