"""Reads a GGUF file's header with ggml. The `gguf` package takes seconds to parse a real model's vocabulary."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from decisiond_worker.runners.llama.library import bind_function
from decisiond_worker.runners.model_file import GgufHeader, TensorInfo

_MAX_DIMENSIONS = 4
_STRING_TYPE = 8
_SCALAR_TYPES: dict[int, Any] = {
    0: ctypes.c_uint8,
    1: ctypes.c_int8,
    2: ctypes.c_uint16,
    3: ctypes.c_int16,
    4: ctypes.c_uint32,
    5: ctypes.c_int32,
    6: ctypes.c_float,
    7: ctypes.c_bool,
    10: ctypes.c_uint64,
    11: ctypes.c_int64,
    12: ctypes.c_double,
}


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


_open = bind_function("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
_free = bind_function("gguf_free", None, c_void_p)
_get_data_offset = bind_function("gguf_get_data_offset", c_size_t, c_void_p)
_count_keys = bind_function("gguf_get_n_kv", c_int64, c_void_p)
_count_tensors = bind_function("gguf_get_n_tensors", c_int64, c_void_p)
_get_key, _get_value_type, _get_string, _get_value_address = (
    bind_function(f"gguf_get_{name}", result, c_void_p, c_int64)
    for name, result in (("key", c_char_p), ("kv_type", c_int), ("val_str", c_char_p), ("val_data", c_void_p))
)
_get_tensor_name, _get_tensor_type, _get_tensor_offset, _get_tensor_size = (
    bind_function(f"gguf_get_tensor_{name}", result, c_void_p, c_int64)
    for name, result in (("name", c_char_p), ("type", c_int), ("offset", c_size_t), ("size", c_size_t))
)
_get_tensor_dimensions = bind_function("gguf_get_tensor_ne", ctypes.POINTER(c_int64), c_void_p, c_int64)


@contextmanager
def open_gguf_context(path: Path) -> Iterator[int | None]:
    """Yield ggml's handle, or None if the file is not valid GGUF."""
    handle = _open(os.fsencode(path), _InitParams(no_alloc=True))
    try:
        yield handle
    finally:
        _free(handle)


def read_tensor_infos(handle: int, path: Path) -> dict[str, TensorInfo]:
    tensors = {}
    for index in range(_count_tensors(handle)):
        dimensions = _get_tensor_dimensions(handle, index)[:_MAX_DIMENSIONS]
        while len(dimensions) > 1 and dimensions[-1] == 1:
            dimensions.pop()
        tensors[os.fsdecode(_get_tensor_name(handle, index))] = TensorInfo(
            path=path,
            ggml_type=_get_tensor_type(handle, index),
            shape=tuple(reversed(dimensions)),
            offset=_get_data_offset(handle) + _get_tensor_offset(handle, index),
            num_bytes=_get_tensor_size(handle, index),
        )
    return tensors


def read_metadata(handle: int) -> dict[str, str | float | None]:
    metadata: dict[str, str | float | None] = {}
    for index in range(_count_keys(handle)):
        key, value_type = _get_key(handle, index).decode(errors="replace"), _get_value_type(handle, index)
        if value_type == _STRING_TYPE:
            metadata[key] = _get_string(handle, index).decode(errors="replace")
        elif value_type in _SCALAR_TYPES:
            metadata[key] = _SCALAR_TYPES[value_type].from_address(_get_value_address(handle, index)).value
        else:
            metadata[key] = None
    return metadata


def read_header(path: Path) -> GgufHeader | None:
    """Return None if the file or one of its shards is not valid GGUF. Loading it with llama.cpp gives the reason."""
    with open_gguf_context(path) as handle:
        if not handle:
            return None
        metadata, tensors = read_metadata(handle), read_tensor_infos(handle, path)
    shard_count = metadata.get("split.count")
    for number in range(2, shard_count + 1 if isinstance(shard_count, int) else 0):
        shard_path = path.with_name(path.name.replace("-00001-of-", f"-{number:05}-of-"))
        with open_gguf_context(shard_path) as handle:
            if not handle or shard_path == path:
                return None
            tensors |= read_tensor_infos(handle, shard_path)
    return GgufHeader(metadata, tensors)
