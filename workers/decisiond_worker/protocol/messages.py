"""The messages between the gateway and a worker: length-prefixed MessagePack."""

import struct
from typing import Literal

import msgspec

from decisiond_worker.protocol.types import Answer, Json, Location, Media, ModelInfo, Question

Runtime = Literal["llama.cpp", "torch"]
Precision = Literal["fp32", "fp16", "bf16", "fp8"]


class WorkerConfig(msgspec.Struct, frozen=True, tag=True):
    """The first message to a worker."""

    path: str
    gpu: bool
    threads: int
    cores: tuple[int, ...] = ()
    context: int | None = None
    cache_tokens: int | None = None
    projector: str | None = None
    runtime: Runtime | Literal["auto"] = "auto"
    precision: Precision | None = None
    """For the PyTorch runner. None selects FP16, or BF16 if the model overflows FP16."""
    allows_16_bit_weights: bool = False
    """On a CPU, there is enough memory to hold quantized weights in 16 bits, if that is faster."""
    gpu_memory_fraction: float = 1.0
    """The fraction of the GPU's memory that the PyTorch runner may size its KV cache for."""
    gpu_memory_share_bytes: int | None = None
    """It replaces `gpu_memory_fraction`. A share is exceeded if it is too small for one prompt of the context."""
    gpu_memory_limit_bytes: int | None = None
    """The PyTorch runner fails to load rather than exceed this."""


class RequestPriority(msgspec.Struct, frozen=True):
    """Cache namespaces share a worker's tokens by `weight`. With weight 0, a request runs only when no other waits."""

    weight: float = 1.0
    prefers_short_batches: bool = False
    """A request of another namespace may arrive at any time."""
    is_bulk: bool = False
    """It is scheduled after the interactive requests of every namespace."""


class EngineRequest(msgspec.Struct, frozen=True, tag=True):
    """Questions on one state. Requests share computed or cached work only within one `cache_namespace`."""

    request_id: int
    cache_namespace: str
    state: Json
    question_ids: tuple[str, ...]
    questions: tuple[Question, ...]
    truncate: bool = False
    media: tuple[Media, ...] = ()
    priority: RequestPriority = RequestPriority()


class AbortRequest(msgspec.Struct, frozen=True, tag=True):
    request_id: int


class RuntimeInfo(msgspec.Struct, frozen=True):
    """Which runner serves the model, and why it was selected."""

    name: Runtime
    reason: str
    precision: Precision | None = None
    """None for llama.cpp, which computes in the file's weight types."""
    load_check_error: float | None = None
    """The PyTorch runner's relative error against its FP32 reference."""


class ModelLoaded(msgspec.Struct, frozen=True, tag=True):
    model: ModelInfo
    runtime: RuntimeInfo
    batch_tokens: int
    """The number of tokens in all the batches that can be in flight at once."""
    cache_tokens: int
    calibration_tokens: int
    is_converted_to_bf16: bool = False
    gpu_memory_bytes: int | None = None
    """Measured after loading, by the PyTorch runner only."""


class LoadFailed(msgspec.Struct, frozen=True, tag=True):
    reason: str


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    """Sent on a timer, also while a batch runs. It shows only that the process is not frozen."""

    peak_resident_bytes: int


class StepStats(msgspec.Struct, frozen=True, tag=True):
    """One finished batch. The runner counts `tokens`, which must equal `charged` (by request id) plus `padding`."""

    tokens: int
    charged: dict[int, int]
    padding: int
    seconds: float
    media_encoded: int = 0
    model_seconds: float = 0.0
    """The part of `seconds` that was spent in the runner."""


class EngineOutput(msgspec.Struct, frozen=True, tag=True):
    """`num_cached_tokens` is the length of the first prompt's prefix that was in the prefix cache on arrival."""

    request_id: int
    answers: tuple[Answer, ...]
    num_cached_tokens: int


class RequestRejected(msgspec.Struct, frozen=True, tag=True):
    """The model cannot process this input. `location` is the path of the invalid field."""

    request_id: int
    code: str
    reason: str
    location: Location


class RequestFailed(msgspec.Struct, frozen=True, tag=True):
    """An error in the model, not in the request."""

    request_id: int
    reason: str


class RequestAborted(msgspec.Struct, frozen=True, tag=True):
    """The reply to `AbortRequest`: no further batch is scheduled for the request."""

    request_id: int


RequestOutcome = EngineOutput | RequestRejected | RequestFailed | RequestAborted
ToWorker = WorkerConfig | EngineRequest | AbortRequest
FromWorker = ModelLoaded | LoadFailed | Heartbeat | StepStats | RequestOutcome

HEARTBEAT_INTERVAL_S = 1.0
FRAME_HEADER = struct.Struct("<I")

to_worker_decoder: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
from_worker_decoder: msgspec.msgpack.Decoder[FromWorker] = msgspec.msgpack.Decoder(FromWorker)


def encode_frame(message: ToWorker | FromWorker) -> bytes:
    body = msgspec.msgpack.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
