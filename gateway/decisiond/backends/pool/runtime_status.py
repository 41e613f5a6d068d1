"""The runner that serves one worker, as the `model_loaded` log event and `/v1/status` report it."""

from typing_extensions import TypedDict

from decisiond_worker.protocol.messages import ModelLoaded, Precision, Runtime


class RuntimeStatus(TypedDict):
    runtime: Runtime | None
    runtime_reason: str | None
    precision: Precision | None
    gpu_memory_bytes: int | None


def build_runtime_status(load_result: ModelLoaded | None) -> RuntimeStatus:
    if load_result is None:
        return RuntimeStatus(runtime=None, runtime_reason=None, precision=None, gpu_memory_bytes=None)
    return RuntimeStatus(
        runtime=load_result.runtime.name,
        runtime_reason=load_result.runtime.reason,
        precision=load_result.runtime.precision,
        gpu_memory_bytes=load_result.gpu_memory_bytes,
    )
