"""An in-memory copy of a model file, with its Q8_0 matrices converted to BF16.

On a CPU with AVX-512 BF16, llama.cpp multiplies those about twice as fast. The result is also more accurate, because
for Q8_0 it quantizes the activations to 8 bits as well.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from io import BufferedWriter
from pathlib import Path

from decisiond_worker.errors import ModelError
from decisiond_worker.runners.llama.gguf_header import open_gguf_context, read_metadata, read_tensor_infos
from decisiond_worker.runners.llama.library import bind_function, has_cpu_feature
from decisiond_worker.runners.model_file import TensorInfo

_Q8_0, _BF16 = 8, 30
_BLOCK_VALUES, _BLOCK_BYTES = 32, 34
# Small enough for the three buffers to stay in a core's cache.
_BLOCKS_PER_READ = 2048
# These are looked up, or multiplied by a few rows, which is bound by memory bandwidth and so is faster in 8 bits.
_UNCONVERTED_NAME = re.compile(r"token_embd|^output\.|_exps\.")
_MFD_CLOEXEC = 1

_set_tensor_type = bind_function("gguf_set_tensor_type", None, c_void_p, c_char_p, c_int)
_get_header_size = bind_function("gguf_get_meta_size", c_size_t, c_void_p)
_get_header_data = bind_function("gguf_get_meta_data", None, c_void_p, c_void_p)
_dequantize_q8_0 = bind_function("dequantize_row_q8_0", None, c_char_p, c_void_p, c_int64)
_convert_fp32_to_bf16 = bind_function("ggml_fp32_to_bf16_row", None, c_void_p, c_void_p, c_int64)


def is_bf16_faster() -> bool:
    """With AMX, llama.cpp has a fast kernel for Q8_0 itself."""
    return has_cpu_feature("avx512_bf16") and not has_cpu_feature("amx_int8")


@contextmanager
def convert_to_bf16(path: str) -> Iterator[str]:
    """Yield the path to load. It is `path` if the file has no Q8_0 matrix, is sharded, or is not valid GGUF."""
    with open_gguf_context(Path(path)) as handle:
        tensors = read_tensor_infos(handle, Path(path)) if handle and "split.count" not in read_metadata(handle) else {}
        names = [
            name for name, info in tensors.items() if info.ggml_type == _Q8_0 and not _UNCONVERTED_NAME.search(name)
        ]
        if not (handle and names):
            yield path
            return
        for name in names:
            _set_tensor_type(handle, os.fsencode(name), _BF16)
        # The memory is held for as long as llama.cpp has it mapped, and never outlives the worker.
        with os.fdopen(_create_memory_file(), "wb") as output:
            header = ctypes.create_string_buffer(_get_header_size(handle))
            _get_header_data(handle, header)
            output.write(header)
            for name, target in read_tensor_infos(handle, Path(path)).items():
                output.seek(target.offset)
                _copy_tensor(tensors[name], target.ggml_type, output)
            output.flush()
            yield f"/proc/self/fd/{output.fileno()}"


def _create_memory_file() -> int:
    # Through libc, because a Python that was built against an old glibc has no `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"bf16-model", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _copy_tensor(source: TensorInfo, target_type: int, output: BufferedWriter) -> None:
    fp32_values, bf16_values = (ctypes.create_string_buffer(size * _BLOCK_VALUES * _BLOCKS_PER_READ) for size in (4, 2))
    read_bytes = _BLOCK_BYTES * _BLOCKS_PER_READ
    with source.path.open("rb") as file:
        file.seek(source.offset)
        for offset in range(0, source.num_bytes, read_bytes):
            data = file.read(expected_bytes := min(read_bytes, source.num_bytes - offset))
            if len(data) < expected_bytes:
                raise ModelError(f"Failed to load {source.path}: the file is truncated. Download it again")
            if source.ggml_type == target_type:
                output.write(data)
                continue
            value_count = len(data) // _BLOCK_BYTES * _BLOCK_VALUES
            _dequantize_q8_0(data, fp32_values, value_count)
            _convert_fp32_to_bf16(fp32_values, bf16_values, value_count)
            output.write(memoryview(bf16_values)[: 2 * value_count])
