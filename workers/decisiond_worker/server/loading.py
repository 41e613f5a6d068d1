"""Loads a model: selects its family, its runner and its scheduler."""

import os
import sys
import textwrap
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from decisiond_worker.engine.cost_model import measure_cost_model
from decisiond_worker.engine.encoder_decoder_scheduler import MAX_PACKED_ENCODER_TOKENS, EncoderDecoderScheduler
from decisiond_worker.engine.level_scheduler import LevelScheduler
from decisiond_worker.engine.packed_scheduler import PackedScheduler
from decisiond_worker.engine.scheduler import Scheduler
from decisiond_worker.engine.single_pass_scheduler import SinglePassScheduler
from decisiond_worker.errors import ModelError
from decisiond_worker.families import select_family
from decisiond_worker.families.base import Family
from decisiond_worker.protocol.messages import ModelLoaded, RuntimeInfo, WorkerConfig
from decisiond_worker.runners.base import ModelRunner
from decisiond_worker.runners.llama import bf16_conversion, library
from decisiond_worker.runners.llama.gguf_header import read_header
from decisiond_worker.runners.llama.model import LlamaModel
from decisiond_worker.runners.llama.multimodal import LlamaMultimodalProcessor
from decisiond_worker.runners.llama.sizing import ContextParams, create_runner
from decisiond_worker.runners.model_file import GgufHeader
from decisiond_worker.runners.torch.models.lfm2_config import parse_config
from decisiond_worker.server.runtime_selection import CpuFeatures, find_reason_to_skip_torch

_MIN_DEFAULT_CACHE_TOKENS = 16_384
# On a CPU a token costs llama.cpp no less in a larger batch, and its buffers grow with the batch.
_LLAMA_CPU_BATCH_TOKENS = 256
_LLAMA_GPU_BATCH_TOKENS = 2048
_MAX_ERROR_CHARACTERS = 600


@dataclass(frozen=True)
class LoadedModel:
    family: Family
    scheduler: Scheduler
    runner: ModelRunner
    message: ModelLoaded


def load_model(config: WorkerConfig) -> LoadedModel:
    library.initialize_backends()
    if config.runtime == "llama.cpp":
        return _load_on_llama(config, "`runtime` is llama.cpp")
    if config.runtime == "torch" or config.precision:
        reason = "`runtime` is torch" if config.runtime == "torch" else "`precision` is set"
        try:
            return _load_on_torch(config, _read_supported_header(config.path), reason)
        except ModelError as error:
            raise ModelError(f"{reason}, but {error}") from None
    try:
        header = _read_supported_header(config.path)
    except ModelError as error:
        return _load_on_llama(config, str(error))
    has_matrix_extensions = library.has_cpu_feature("avx512_bf16") or library.has_cpu_feature("amx_int8")
    cpu = CpuFeatures(library.has_cpu_feature("avx2"), has_matrix_extensions)
    if skip_reason := find_reason_to_skip_torch(config, header, cpu):
        return _load_on_llama(config, skip_reason)
    try:
        return _load_on_torch(config, header, f"PyTorch is faster on this {'GPU' if config.gpu else 'CPU'}")
    except ModelError as error:
        if config.gpu and not library.has_gpu():
            raise ModelError(f"{error}; llama.cpp cannot use the GPU either") from None
        failure = str(error)
    # Outside the handler, whose traceback holds the failed runner's tensors.
    if torch_loading := sys.modules.get("decisiond_worker.runners.torch.loading"):
        torch_loading.release_memory()
    return _load_on_llama(config, failure)


def can_use_gpu(path: str | None, runtime: str) -> bool:
    """Return whether `runtime` can run the model at `path` on a GPU. Without a path, ask only about llama.cpp."""
    library.initialize_backends()
    if runtime != "torch" and library.has_gpu():
        return True
    if path is None or runtime == "llama.cpp":
        return False
    try:
        _read_supported_header(path)
    except ModelError:
        return False
    from decisiond_worker.runners.torch.loading import has_supported_gpu

    return has_supported_gpu()


def _read_supported_header(path: str) -> GgufHeader:
    """Raise `ModelError` unless the PyTorch runner is installed and supports the file. It does not import torch."""
    if not find_spec("torch"):
        raise ModelError("PyTorch is not installed (it comes with the `torch` extra)")
    header = read_header(Path(path))
    if header is None:
        raise ModelError(f"{path} is not a valid GGUF file")
    parse_config(header)
    return header


def _load_family(config: WorkerConfig, model: LlamaModel) -> tuple[Family, LlamaMultimodalProcessor | None]:
    family_class, processor = select_family(model), None
    if config.projector and family_class.media:
        processor = LlamaMultimodalProcessor(config.projector, model, config.threads, config.gpu and library.has_gpu())
    family = family_class(model, config.context, processor)
    if config.cache_tokens and config.cache_tokens < family.context:
        raise ModelError(f"`cache_tokens` is less than the context of {family.context}; raise it, or lower `context`")
    return family, processor


def _configure_compilation() -> None:
    """Inductor and Triton read these variables when they are imported. Inductor's default is a temporary directory."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "decisiond")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_directory / "inductor"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_directory / "triton"))
    # A pool of compiler processes would take longer to start than these few kernels take to compile.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Triton warns on every start unless this is set.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def _load_on_torch(config: WorkerConfig, header: GgufHeader, reason: str) -> LoadedModel:
    model = LlamaModel(config.path, gpu=False, loads_weights=False)
    family, _ = _load_family(config, model)
    try:
        _configure_compilation()
        from decisiond_worker.runners.torch.loading import load_runner

        loaded = load_runner(config, header, model.tokenizer, family.context)
        runner, limits = loaded.runner, loaded.runner.limits
        cost_model = measure_cost_model(runner, limits.max_num_batched_tokens, config.gpu)
    except ModelError:
        raise
    except Exception as error:
        # A broken installation, compiler or driver, or a lack of memory. No client's text is involved yet.
        details = textwrap.shorten(str(error), _MAX_ERROR_CHARACTERS)
        raise ModelError(f"the PyTorch runner failed to load: {type(error).__name__}: {details}") from None
    message = ModelLoaded(
        model=family.info,
        runtime=RuntimeInfo("torch", reason, loaded.precision, loaded.relative_error),
        batch_tokens=cost_model.batch_tokens * limits.max_batches_in_flight,
        cache_tokens=limits.num_kv_slots - limits.num_reserve_slots,
        calibration_tokens=cost_model.num_measured_tokens,
        gpu_memory_bytes=loaded.gpu_memory_bytes,
    )
    return LoadedModel(family, PackedScheduler(limits, cost_model), runner, message)


def _load_on_llama(config: WorkerConfig, reason: str) -> LoadedModel:
    converts = config.allows_16_bit_weights and not config.gpu and bf16_conversion.is_bf16_faster()
    with bf16_conversion.convert_to_bf16(config.path) if converts else nullcontext(config.path) as path:
        model = LlamaModel(path, config.gpu)
    family, processor = _load_family(config, model)
    params = ContextParams(
        requirements=family.requirements,
        context=family.context,
        cache_tokens=config.cache_tokens or max(family.context, _MIN_DEFAULT_CACHE_TOKENS),
        batch_tokens=_LLAMA_GPU_BATCH_TOKENS if config.gpu else _LLAMA_CPU_BATCH_TOKENS,
        threads=config.threads,
        has_2d_positions=bool(processor and processor.has_2d_positions),
    )
    runner = create_runner(model, params)
    message = ModelLoaded(
        model=family.info,
        runtime=RuntimeInfo("llama.cpp", reason),
        batch_tokens=MAX_PACKED_ENCODER_TOKENS,
        cache_tokens=0,
        calibration_tokens=0,
        is_converted_to_bf16=path != config.path,
    )
    if model.has_encoder:
        return LoadedModel(family, EncoderDecoderScheduler(runner.limits), runner, message)
    cost_model = measure_cost_model(runner, params.batch_tokens, config.gpu)
    scheduler_class = SinglePassScheduler if family.requirements.requires_single_pass else LevelScheduler
    message = replace(
        message,
        batch_tokens=cost_model.batch_tokens,
        cache_tokens=params.cache_tokens,
        calibration_tokens=cost_model.num_measured_tokens,
    )
    return LoadedModel(family, scheduler_class(runner.limits, cost_model), runner, message)
