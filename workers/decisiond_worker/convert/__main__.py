"""python -m decisiond_worker.convert CHECKPOINT_DIRECTORY OUTPUT.gguf [--name NAME]"""

import argparse
import signal
import sys
from pathlib import Path
from typing import Literal

import msgspec

from decisiond_worker.convert import flan_t5, smollm2
from decisiond_worker.convert.errors import CheckpointError
from decisiond_worker.convert.files import read_config, require_files

_CONVERTERS = {"t5": flan_t5.convert_checkpoint, "llama": smollm2.convert_checkpoint}


class _ModelTypeConfig(msgspec.Struct):
    model_type: Literal["t5", "llama"]


def convert_checkpoint(checkpoint: Path, output: Path, name: str) -> None:
    require_files(checkpoint, ["config.json"])
    config = read_config(checkpoint / "config.json", _ModelTypeConfig, "Flan-T5 or SmolLM2")
    _CONVERTERS[config.model_type](checkpoint, output, name)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m decisiond_worker.convert",
        description="Convert a Flan-T5 or SmolLM2 checkpoint to a Q8_0 GGUF file.",
    )
    parser.add_argument("checkpoint", type=Path, help="a directory with config.json, model.safetensors and a tokenizer")
    parser.add_argument("output", type=Path, help="the GGUF file to write")
    parser.add_argument("--name", help="the model's name in the file (default: the output's name without its suffix)")
    arguments = parser.parse_args()

    # By default SIGTERM ends the process without removing its temporary file.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        convert_checkpoint(arguments.checkpoint, arguments.output, arguments.name or arguments.output.stem)
    except (CheckpointError, OSError) as error:
        sys.exit(f"Cannot convert {arguments.checkpoint} to {arguments.output}: {error}")
    except KeyboardInterrupt:
        sys.exit(f"The conversion of {arguments.checkpoint} was interrupted")


if __name__ == "__main__":
    main()
