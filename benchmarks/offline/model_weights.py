"""Completes a timing model from its outline. Drawing Q8_0 blocks takes seconds, where quantizing takes minutes."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.offline import layout
from tests.models.converted import get_model_path

Q8_0_BLOCK = np.dtype([("scale", np.float16), ("values", np.int8, 32)])
MAX_QUANTIZED_VALUE = 127
QUANTIZED_DEVIATION = float(np.arange(-MAX_QUANTIZED_VALUE, MAX_QUANTIZED_VALUE + 1).std())


def prepare_model(name: str) -> Path:
    """Return the path of the kit's model `name`, after writing its weights if it has none yet."""
    if not (model_path := get_model_path(name)).exists():
        _write_weights(model_path)
    return model_path


def _write_weights(model_path: Path) -> None:
    """Write `model_path` from the `.header` and `.json` files beside it."""
    header = model_path.with_suffix(".header").read_bytes()
    tensors = json.loads(model_path.with_suffix(".json").read_text())
    *offsets, file_size = accumulate((tensor["padded_byte_count"] for tensor in tensors), initial=len(header))
    temporary_path = model_path.with_suffix(".partial")
    temporary_path.write_bytes(header)
    os.truncate(temporary_path, file_size)

    def write_tensor(tensor: dict, offset: int) -> None:
        with temporary_path.open("r+b") as file:
            file.seek(offset)
            file.write(_draw_tensor(tensor, np.random.default_rng(offset)).view(np.uint8))

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        list(executor.map(write_tensor, tensors, offsets))
    temporary_path.replace(model_path)


def _draw_tensor(tensor: dict, generator: np.random.Generator) -> np.ndarray:
    if tensor["type"] == "F32":
        return generator.normal(tensor["mean"], tensor["deviation"], tensor["byte_count"] // 4).astype(np.float32)
    if tensor["type"] != "Q8_0" or tensor["mean"]:
        raise ValueError(f"expected F32, or Q8_0 with a mean of 0, got {tensor}")
    blocks = np.empty(tensor["byte_count"] // Q8_0_BLOCK.itemsize, Q8_0_BLOCK)
    blocks["scale"] = tensor["deviation"] / QUANTIZED_DEVIATION
    blocks["values"] = generator.integers(
        -MAX_QUANTIZED_VALUE, MAX_QUANTIZED_VALUE, blocks["values"].shape, np.int8, endpoint=True
    )
    return blocks


if __name__ == "__main__":
    print(prepare_model(layout.TIMING_MODEL))
