"""Reads tensor shapes from a GGUF header. The `gguf` package needs numpy, which stays out of the gateway's process."""

import math
import os
import struct
from io import BufferedReader
from pathlib import Path

_HEADER = struct.Struct("<4sIQQ")
_ARRAY_HEADER = struct.Struct("<IQ")
_TENSOR_TYPE_AND_OFFSET_BYTES = 12
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")
_STRING_TYPE, _ARRAY_TYPE = 8, 9
_BYTES_BY_SCALAR_TYPE = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_MAX_DIMENSIONS = 4
# A weight takes at least one bit.
_MAX_PARAMETERS_PER_BYTE = 8


def count_parameters(path: Path) -> int:
    """Return the number of elements in the file's tensors, or 0 for a malformed header, which the worker reports."""
    try:
        with path.open("rb") as file:
            _, _, tensor_count, metadata_count = _HEADER.unpack(file.read(_HEADER.size))
            for _ in range(metadata_count):
                _skip_string(file)
                _skip_value(file)
            parameter_count = sum(_read_element_count(file) for _ in range(tensor_count))
            return min(parameter_count, _MAX_PARAMETERS_PER_BYTE * os.fstat(file.fileno()).st_size)
    except OSError, KeyError, OverflowError, ValueError, struct.error:
        return 0


def _read_integer(file: BufferedReader, layout: struct.Struct) -> int:
    return int(layout.unpack(file.read(layout.size))[0])


def _skip_string(file: BufferedReader) -> None:
    file.seek(_read_integer(file, _UINT64), os.SEEK_CUR)


def _skip_value(file: BufferedReader) -> None:
    value_type, count = _read_integer(file, _UINT32), 1
    if value_type == _ARRAY_TYPE:
        value_type, count = _ARRAY_HEADER.unpack(file.read(_ARRAY_HEADER.size))
    if value_type == _STRING_TYPE:
        for _ in range(count):
            _skip_string(file)
    else:
        file.seek(count * _BYTES_BY_SCALAR_TYPE[value_type], os.SEEK_CUR)


def _read_element_count(file: BufferedReader) -> int:
    _skip_string(file)
    if (dimension_count := _read_integer(file, _UINT32)) > _MAX_DIMENSIONS:
        raise ValueError(f"a tensor has {dimension_count} dimensions")
    shape = [_read_integer(file, _UINT64) for _ in range(dimension_count)]
    file.seek(_TENSOR_TYPE_AND_OFFSET_BYTES, os.SEEK_CUR)
    return math.prod(shape)
