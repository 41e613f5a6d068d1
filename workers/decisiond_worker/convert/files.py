"""Reads a checkpoint's files, and writes a GGUF file atomically."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import gguf
import msgspec

from decisiond_worker.convert.errors import CheckpointError


def require_files(checkpoint: Path, names: Iterable[str]) -> None:
    if not checkpoint.is_dir():
        raise CheckpointError("the checkpoint is not a directory")
    if missing := [name for name in names if not (checkpoint / name).is_file()]:
        raise CheckpointError(f"the checkpoint has no {' and no '.join(missing)}")


def read_config[Config: msgspec.Struct](path: Path, config_type: type[Config], model_name: str) -> Config:
    try:
        return msgspec.json.decode(path.read_bytes(), type=config_type)
    except msgspec.DecodeError as error:
        raise CheckpointError(f"{path.name} does not describe a {model_name} model: {error}") from error


def write_gguf(writer: gguf.GGUFWriter, output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    # In the output's directory, because a rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".partial-") as directory:
        temporary_path = Path(directory, "model")
        with closing(writer):
            writer.write_header_to_file(temporary_path)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        # Without fsync, a power loss could leave `output` referring to data that never reached the disk.
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(output)
