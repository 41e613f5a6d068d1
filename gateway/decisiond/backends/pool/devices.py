"""Which GPU or cores each worker gets. No I/O."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from decisiond.config.schema import ModelConfig
from decisiond.errors import StartupError

GPU_WORKER_THREADS = 4

log = logging.getLogger("decisiond")


@dataclass(frozen=True)
class Machine:
    """What the gateway may use. `gpus` holds UUIDs, in the order that `devices` counts. `cpu_quota` is in cores."""

    cores: tuple[int, ...]
    gpus: tuple[str, ...] = ()
    build_has_gpu: bool = False
    cpu_quota: float | None = None
    can_pin: bool = True
    memory_bytes: int = 0


@dataclass(frozen=True)
class Seat:
    """One worker's place. With no `cores` it is unpinned."""

    gpu_uuid: str | None
    cores: tuple[int, ...]
    threads: int

    @property
    def device(self) -> str:
        return self.gpu_uuid or "cpu"

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        return {**base, "CUDA_VISIBLE_DEVICES": self.gpu_uuid or ""}


def visible_gpus(uuid_by_index: Mapping[int, str], selection: str | None) -> tuple[str, ...]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: an invalid entry ends the list, and a repeated one empties it."""
    if selection is None or not uuid_by_index:
        return tuple(uuid_by_index.values())
    visible: list[str] = []
    for entry in map(str.strip, selection.split(",")):
        if entry.startswith("MIG-"):
            matches = [entry]
        elif entry.startswith("GPU-"):
            matches = [uuid for uuid in uuid_by_index.values() if uuid.startswith(entry)]
        else:
            matches = [uuid for index, uuid in uuid_by_index.items() if entry.isdecimal() and index == int(entry)]
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return ()
        visible += matches
    return tuple(visible)


def validate_devices(models: Mapping[str, ModelConfig], machine: Machine) -> None:
    """Raise StartupError if a model's `devices` names a GPU that `machine` lacks."""
    _resolve_named_devices(models, machine)


def assign_seats(
    models: Mapping[str, ModelConfig],
    machine: Machine,
    check_gpu_support: Callable[[str], bool],
    current_gpus: Mapping[str, str | None],
) -> dict[str, list[Seat]]:
    """Assign a device and cores to each worker.

    `check_gpu_support` takes a model's name and is slow, so it is called only if `machine` does not give the answer.
    `current_gpus` has the GPU of each running model that a reload leaves unchanged.
    """
    placements = _place(models, machine, check_gpu_support, current_gpus)
    wanted_threads = [models[name].threads for name, gpus in placements.items() for gpu in gpus if gpu is None]
    cpu_seats = iter(_cpu_seats(wanted_threads, machine))
    gpu_threads = max(1, int(min(GPU_WORKER_THREADS, len(machine.cores), machine.cpu_quota or GPU_WORKER_THREADS)))
    return {
        name: [Seat(gpu, (), models[name].threads or gpu_threads) if gpu else next(cpu_seats) for gpu in gpus]
        for name, gpus in placements.items()
    }


def _place(
    models: Mapping[str, ModelConfig],
    machine: Machine,
    check_gpu_support: Callable[[str], bool],
    current_gpus: Mapping[str, str | None],
) -> dict[str, list[str | None]]:
    """Each worker's GPU, or None for the CPU."""

    def supports_gpu(name: str) -> bool:
        runtime = models[name].requested_runtime
        if runtime == "llama.cpp" or (runtime == "auto" and machine.build_has_gpu):
            return machine.build_has_gpu
        return check_gpu_support(name)

    placements = _resolve_named_devices(models, machine)
    workers_on = Counter(gpu for gpus in placements.values() for gpu in gpus)
    # Running models come first, so that a new model counts their workers.
    for name in sorted((name for name in models if not placements[name]), key=lambda name: name not in current_gpus):
        gpu = None
        if machine.gpus and supports_gpu(name):
            gpu = current_gpus.get(name) or min(machine.gpus, key=workers_on.__getitem__)
        elif machine.gpus:
            _warn_of_unused_gpu(name, models[name])
        workers_on[gpu] += 1
        placements[name].append(gpu)
    return placements


def _warn_of_unused_gpu(name: str, model: ModelConfig) -> None:
    if model.requested_runtime == "torch":
        log.warning(
            "model %s runs on the CPU, because PyTorch cannot run it on this machine's GPU; "
            "install the extra decisiond[torch], with a CUDA build of PyTorch that the driver supports",
            name,
        )
    else:
        log.warning(
            "model %s runs on the CPU, because llama.cpp cannot use this machine's GPU; "
            "reinstall llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=on, "
            "or install the extra decisiond[torch] if the PyTorch runner supports the model",
            name,
        )


def _resolve_named_devices(models: Mapping[str, ModelConfig], machine: Machine) -> dict[str, list[str | None]]:
    return {
        name: [None if device == "cpu" else _named_gpu(name, device, machine) for device in model.devices or ()]
        for name, model in models.items()
    }


def _named_gpu(model: str, index: int, machine: Machine) -> str:
    if index >= len(machine.gpus):
        raise StartupError(
            f"model {model!r} asks for GPU {index}, but the gateway has {len(machine.gpus) or 'no'} GPU(s), counted "
            "from 0; change its `devices` (cpu is one too), or check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return machine.gpus[index]


def _cpu_seats(wanted_threads: Sequence[int | None], machine: Machine) -> list[Seat]:
    if not wanted_threads:
        return []
    shares = [min(threads or 1, len(machine.cores)) for threads in wanted_threads]
    for _ in range(len(machine.cores) - sum(shares)):
        shares[shares.index(min(shares))] += 1
    # A quota limits threads and not affinity, or every pod on a node would crowd onto the same first cores.
    thread_limit = len(machine.cores)
    if machine.cpu_quota and None in wanted_threads:
        unclaimed = machine.cpu_quota - sum(filter(None, wanted_threads))
        thread_limit = max(1, int(unclaimed / wanted_threads.count(None)))
    cores = cycle(machine.cores)
    return [
        Seat(None, tuple(sorted(islice(cores, share))) if machine.can_pin else (), threads or min(share, thread_limit))
        for share, threads in zip(shares, wanted_threads, strict=True)
    ]
