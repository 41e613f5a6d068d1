"""Writes a timing model without its weights: `NAME.header`, and `NAME.json` with each tensor's size and distribution.

It imports the generator as the top-level package `generate`, which replaces modules, so it needs its own process.
"""

import argparse
import json
import math
from pathlib import Path
from unittest.mock import patch

import numpy as np
from generate import metadata_steps
from generate.__main__ import MODELS
from generate.upstream import Upstream
from generate.weights import FileWeights


def write_outline(upstream: Upstream, name: str, output_directory: Path) -> None:
    distributions, tensors = {}, []

    def record_distribution(_, tensor_name, shape, deviation, mean=0.0):
        distributions[tensor_name] = {"deviation": deviation, "mean": mean}
        return np.broadcast_to(np.float32(0), shape)

    def record_tensor(writer, tensor_name, values, type_name):
        tensor_type = upstream.gguf.GGMLQuantizationType[type_name]
        byte_count = math.prod(upstream.gguf.quant_shape_to_byte_shape(values.shape, tensor_type))
        writer.add_tensor_info(tensor_name, values.shape, values.dtype, byte_count, tensor_type)
        padded_byte_count = writer.ggml_pad(byte_count, writer.data_alignment)
        tensors.append(
            {"type": type_name, "byte_count": byte_count, "padded_byte_count": padded_byte_count}
            | distributions[tensor_name]
        )

    def write_header(writer, _):
        writer.write_header_to_file(path=output_directory / f"{name}.header")
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.write_padding(writer.fout[0], writer.fout[0].tell())
        writer.close()

    with (
        patch.object(FileWeights, "random", record_distribution),
        patch.object(upstream, "add_tensor", record_tensor),
        patch.object(metadata_steps, "save", write_header),
    ):
        MODELS[name](upstream, output_directory / f"{name}.gguf")
    (output_directory / f"{name}.json").write_text(json.dumps(tensors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_source", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("model", choices=MODELS)
    options = parser.parse_args()
    write_outline(Upstream(options.llama_source.resolve()), options.model, options.output_directory)


if __name__ == "__main__":
    main()
