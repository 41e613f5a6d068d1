"""Reads GGUF tensors into PyTorch. Files are read and not mapped, so changing one cannot affect a loaded model."""

from collections.abc import Callable, Mapping, Sequence

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decisiond_worker.errors import ModelError
from decisiond_worker.runners.model_file import TensorInfo

RowLookup = Callable[[Tensor], Tensor]
"""Maps row indices to the rows of a matrix."""

_Q8_0_BLOCK_BYTES = 34
# Bounds the FP32 copy of an embedding matrix that is held during conversion.
_ROWS_PER_CONVERSION = 8192


class TensorReader:
    """Tensor names omit the ".weight" suffix."""

    def __init__(self, tensors: Mapping[str, TensorInfo], device: torch.device) -> None:
        self._tensors, self.device = tensors, device

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[f"{name}.weight"].shape

    def read_tensor(self, name: str) -> Tensor:
        """Return the tensor in FP32."""
        info = self._tensors[f"{name}.weight"]
        return self._dequantize(info, _read_stored_rows(info)).view(info.shape)

    def read_rows(self, name: str, indices: Sequence[int]) -> Tensor:
        """Return some rows of a matrix in FP32."""
        info = self._tensors[f"{name}.weight"]
        return self._dequantize(info, np.concatenate([_read_stored_rows(info, index, 1) for index in indices]))

    def load_row_lookup(self, name: str, dtype: torch.dtype) -> RowLookup:
        """On a CPU the matrix stays quantized, since a batch reads few of its rows."""
        info = self._tensors[f"{name}.weight"]
        stored_rows = _read_stored_rows(info)
        if self.device.type == "cpu":
            return lambda indices: self._dequantize(info, stored_rows[indices.numpy()]).to(dtype)
        matrix = torch.empty(info.shape, dtype=dtype, device=self.device)
        for start in range(0, len(matrix), _ROWS_PER_CONVERSION):
            rows = slice(start, start + _ROWS_PER_CONVERSION)
            matrix[rows] = self._dequantize(info, stored_rows[rows])
        return lambda indices: matrix.index_select(0, indices)

    def _dequantize(self, info: TensorInfo, stored_rows: NDArray[np.uint8]) -> Tensor:
        if info.ggml_type == gguf.GGMLQuantizationType.Q8_0:
            # The most common type is converted on the device, in a fraction of the time that numpy takes.
            blocks = torch.from_numpy(stored_rows).to(self.device).view(-1, _Q8_0_BLOCK_BYTES)
            scales, values = blocks[:, :2].contiguous().view(torch.float16), blocks[:, 2:].view(torch.int8)
            return values.float().mul_(scales.float()).view(len(stored_rows), -1)
        try:
            rows = gguf.dequantize(stored_rows, gguf.GGMLQuantizationType(info.ggml_type))
        except (NotImplementedError, ValueError):
            raise ModelError(f"the `gguf` package cannot dequantize tensors of ggml type {info.ggml_type}") from None
        return torch.from_numpy(rows).to(self.device)


def _read_stored_rows(info: TensorInfo, first_row: int = 0, row_count: int | None = None) -> NDArray[np.uint8]:
    total_rows = info.shape[0] if len(info.shape) > 1 else 1
    row_bytes = info.num_bytes // total_rows
    num_bytes = (row_count or total_rows) * row_bytes
    data = np.fromfile(info.path, np.uint8, num_bytes, offset=info.offset + first_row * row_bytes)
    if len(data) < num_bytes:
        raise ModelError(f"Failed to load {info.path}: the file is truncated. Download it again")
    return data.reshape(-1, row_bytes)
