"""All that a configuration needs from outside it: keys, files and devices. Making one blocks, and may download."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from decisiond.backends.pool.devices import Machine, Seat, assign_seats, validate_devices
from decisiond.backends.pool.gpu_memory import GpuMemoryShare, divide_gpu_memory
from decisiond.backends.pool.machine import check_gpu_support
from decisiond.backends.pool.room import may_widen
from decisiond.backends.pool.supervisor import Launch
from decisiond.config.keys import METRICS_KEY_VARIABLE, api_keys, secret
from decisiond.config.schema import Config
from decisiond.errors import StartupError
from decisiond.sources import ModelFiles, ModelSize, fetch
from decisiond.worker_python import check_worker_python
from decisiond_worker.protocol.messages import WorkerConfig


@dataclass(frozen=True)
class Blueprint:
    config: Config
    tenant_keys: Mapping[str, str]
    provider_keys: Mapping[str, str]
    store_password: str | None
    metrics_key: str | None
    seats: Mapping[str, list[Seat]]
    files: Mapping[str, ModelFiles]
    memory_budget: Mapping[str, int]
    """By `Seat.device`."""
    memory_bytes: int
    sizes: Mapping[str, ModelSize]
    worker_environment: Mapping[str, str]

    @classmethod
    def draw(cls, config: Config, machine: Machine, previous: Blueprint | None = None) -> Blueprint:
        """The quick checks come first, so that a mistake is not found after a long download."""
        models, variable = config.local_models, config.store.password_env
        tenant_keys = api_keys(config, config.host, os.environ)
        provider_keys = {
            name: secret(f"model {name!r}", model.api_key_env, os.environ)
            for name, model in config.hosted_models.items()
            if model.api_key_env
        }
        store_password = secret("the store", variable, os.environ) if variable else None
        has_metrics_key = METRICS_KEY_VARIABLE in os.environ
        metrics_key = secret("/metrics", METRICS_KEY_VARIABLE, os.environ) if has_metrics_key else None
        memory_budget = {_device(device, machine): size for device, size in config.memory_budget.items()}
        validate_devices(models, machine)
        if models:
            check_worker_python()

        files = {name: fetch(model.source, model.revision, model.projector) for name, model in models.items()}
        # A worker runs an untrusted file, and has no use for any key.
        keys = {*tenant_keys.values(), *provider_keys.values(), store_password, metrics_key}
        environment = {variable: value for variable, value in os.environ.items() if value.strip() not in keys}
        seats = assign_seats(
            models,
            machine,
            lambda name: check_gpu_support(files[name], models[name].requested_runtime, environment),
            previous._find_unchanged_gpus(config) if previous else {},
        )
        return cls(
            config=config,
            tenant_keys=tenant_keys,
            provider_keys=provider_keys,
            store_password=store_password,
            metrics_key=metrics_key,
            seats=seats,
            files=files,
            memory_budget=memory_budget,
            memory_bytes=machine.memory_bytes,
            sizes={name: files[name].read_size() for name in models},
            worker_environment=environment,
        )

    def launches(self, name: str) -> list[Launch]:
        return [
            Launch(
                name,
                worker,
                seat.device,
                self._build_worker_config(name, seat),
                seat.environment(self.worker_environment),
            )
            for worker, seat in enumerate(self.seats[name])
        ]

    @cached_property
    def _may_widen(self) -> Mapping[str, bool]:
        return may_widen(self.config, self.seats, self.sizes, self.memory_bytes)

    def _find_unchanged_gpus(self, new_config: Config) -> dict[str, str | None]:
        return {
            name: self.seats[name][0].gpu_uuid
            for name, model in self.config.local_models.items()
            if not model.devices and model == new_config.models.get(name)
        }

    def _build_worker_config(self, name: str, seat: Seat) -> WorkerConfig:
        model, files = self.config.local_models[name], self.files[name]
        gpu_memory = self._divide_gpu_memory(seat.gpu_uuid)[name] if seat.gpu_uuid else GpuMemoryShare()
        return WorkerConfig(
            path=str(files.model),
            gpu=bool(seat.gpu_uuid),
            threads=seat.threads,
            cores=seat.cores,
            context=model.context,
            cache_tokens=model.cache_tokens,
            projector=str(files.projector) if files.projector else None,
            runtime=model.runtime,
            precision=model.precision,
            allows_16_bit_weights=self._may_widen[name] and not seat.gpu_uuid,
            gpu_memory_fraction=gpu_memory.fraction,
            gpu_memory_share_bytes=gpu_memory.num_bytes,
            gpu_memory_limit_bytes=(model.memory or self.memory_budget.get(seat.device)) if seat.gpu_uuid else None,
        )

    def _divide_gpu_memory(self, gpu_uuid: str) -> Mapping[str, GpuMemoryShare]:
        models = {
            name: model
            for name, model in self.config.local_models.items()
            if any(seat.gpu_uuid == gpu_uuid for seat in self.seats[name])
        }
        return divide_gpu_memory(models, self.sizes, self.memory_budget.get(gpu_uuid))


def _device(device: int | str, machine: Machine) -> str:
    if isinstance(device, int) and device >= len(machine.gpus):
        raise StartupError(f"`memory_budget` names GPU {device}, but the gateway has {len(machine.gpus)}; remove it")
    return device if isinstance(device, str) else machine.gpus[device]
