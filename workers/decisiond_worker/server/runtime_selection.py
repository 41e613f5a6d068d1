"""Decides whether `runtime: auto` tries the PyTorch runner. No I/O.

The decision is a rule and not a timing at load, so that all replicas of a model use one runner and give one answer.
"""

import math
from dataclasses import dataclass

from decisiond_worker.protocol.messages import WorkerConfig
from decisiond_worker.runners.model_file import GgufHeader

# Below this, PyTorch's overhead for each operator outweighs its faster matrix products.
_MIN_CPU_PARAMETERS = 50_000_000
# llama.cpp answers a short prompt as fast from 4-bit weights, which take a quarter of the memory of 16-bit ones.
_MIN_CPU_BITS_PER_WEIGHT = 8


@dataclass(frozen=True, slots=True)
class CpuFeatures:
    """The instruction sets that the installed llama.cpp uses."""

    has_avx2: bool
    has_matrix_extensions: bool
    """AVX-512 BF16 or AMX, which the PyTorch runner's FP16 path does not use."""


def find_reason_to_skip_torch(config: WorkerConfig, header: GgufHeader, cpu: CpuFeatures) -> str | None:
    """Return why llama.cpp is the better runner for a model that PyTorch supports, or None if PyTorch is."""
    if config.gpu:
        return None
    num_parameters = sum(math.prod(info.shape) for info in header.tensors.values())
    num_bits = 8 * sum(info.num_bytes for info in header.tensors.values())
    if num_parameters < _MIN_CPU_PARAMETERS:
        return "llama.cpp is faster on a CPU for a model this small"
    if num_bits < _MIN_CPU_BITS_PER_WEIGHT * num_parameters:
        return f"on a CPU, llama.cpp is preferred for weights of fewer than {_MIN_CPU_BITS_PER_WEIGHT} bits"
    if not cpu.has_avx2 or cpu.has_matrix_extensions:
        return "PyTorch is known to be faster only on x86 CPUs with AVX2 and without AVX-512 BF16 or AMX"
    if not config.allows_16_bit_weights:
        return "PyTorch needs memory for 16-bit weights, which `widen` does not allow"
    return None
