"""Matrix multiplication: the one place that chooses a weight format and an operator for a device and a precision."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from decisiond_worker.errors import ModelError
from decisiond_worker.protocol.messages import Precision

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_MIN_FP8_CAPABILITY = (8, 9)
_DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.bfloat16,
}


class _Fp8Weight(NamedTuple):
    values: Tensor
    row_scales: Tensor


class _FbgemmWeight(NamedTuple):
    """FP16 weights that FBGEMM multiplies in FP32. For few rows that is much faster than `functional.linear`."""

    packed: Any


LinearWeight = Tensor | _Fp8Weight | _FbgemmWeight


@dataclass(frozen=True, slots=True)
class WeightFormat:
    precision: Precision
    uses_fbgemm: bool = False

    @property
    def storage_dtype(self) -> torch.dtype:
        """The dtype of the KV cache, and of the weights that are not FP8."""
        return _DTYPES[self.precision]

    @property
    def activation_dtype(self) -> torch.dtype:
        """The dtype that `apply_linear` returns."""
        return torch.float32 if self.uses_fbgemm else self.storage_dtype

    def convert_weight(self, matrix: Tensor, *, allows_fp8: bool = False) -> LinearWeight:
        if self.uses_fbgemm:
            return _FbgemmWeight(torch.ops.quantized.linear_prepack_fp16(matrix, None))
        if self.precision == "fp8" and allows_fp8:
            return _quantize_rows(matrix)
        return matrix.to(self.storage_dtype)


def select_weight_format(precision: Precision, device: torch.device) -> WeightFormat:
    is_cuda = device.type == "cuda"
    if precision == "fp8" and not (is_cuda and torch.cuda.get_device_capability(device) >= _MIN_FP8_CAPABILITY):
        raise ModelError("`precision: fp8` needs a GPU of compute capability 8.9 or later")
    return WeightFormat(precision, uses_fbgemm=precision == "fp16" and not is_cuda and has_fbgemm())


def has_fbgemm() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines and hasattr(
        torch.ops.quantized, "linear_dynamic_fp16"
    )


def apply_linear(hidden: Tensor, weight: LinearWeight) -> Tensor:
    if isinstance(weight, Tensor):
        return functional.linear(hidden.to(weight.dtype), weight)
    if isinstance(weight, _FbgemmWeight):
        output: Tensor = torch.ops.quantized.linear_dynamic_fp16(hidden, weight.packed)
        return output
    values, row_scales = _quantize_rows(hidden)
    return torch._scaled_mm(
        values, weight.values.t(), row_scales, weight.row_scales.t(), out_dtype=torch.bfloat16, use_fast_accum=True
    )


def _quantize_rows(matrix: Tensor) -> _Fp8Weight:
    matrix = matrix.float()
    row_scales = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-12) / _FP8_MAX
    return _Fp8Weight((matrix / row_scales).to(torch.float8_e4m3fn), row_scales)
