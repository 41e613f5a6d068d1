"""Copies of a model with something changed, such as a temperature, a template or broken weights."""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

NEW_KEY_TYPES = {
    str: gguf.GGUFValueType.STRING,
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
}


def altered_model(
    source: Path,
    target: Path,
    *,
    metadata: dict[str, str | int | float | None] | None = None,
    tensors: Callable[[str, np.ndarray], np.ndarray] | None = None,
) -> Path:
    """Copy `source` to `target`, and return `target`.

    `metadata` sets keys, or removes those whose value is None. `tensors` is given the name and a writable copy of
    each F32 tensor, and returns what to store. Quantised tensors are copied as they are.
    """
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields[gguf.Keys.General.ARCHITECTURE].contents())
    # The writer has set the architecture, which the caller may want to change or remove like any other key.
    writer.kv_data[0] = _changed(_read_metadata(reader), metadata or {})
    for tensor in reader.tensors:
        values = np.array(tensor.data)
        if tensors and tensor.tensor_type == gguf.GGMLQuantizationType.F32:
            values = np.ascontiguousarray(tensors(tensor.name, values), dtype=np.float32)
        writer.add_tensor(tensor.name, values, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _read_metadata(reader: gguf.GGUFReader) -> dict[str, gguf.GGUFValue]:
    # The reader lists the header's own numbers among the keys, under "GGUF.".
    return {
        key: gguf.GGUFValue(field.contents(), *field.types)
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }


def _changed(
    metadata: dict[str, gguf.GGUFValue], changes: dict[str, str | int | float | None]
) -> dict[str, gguf.GGUFValue]:
    changed = dict(metadata)
    for key, value in changes.items():
        if value is None:
            del changed[key]
        elif key in metadata and type(metadata[key].value) is type(value):
            # llama.cpp refuses a number that is stored at another width than it expects.
            changed[key] = gguf.GGUFValue(value, metadata[key].type)
        else:
            changed[key] = gguf.GGUFValue(value, NEW_KEY_TYPES[type(value)])
    return changed
