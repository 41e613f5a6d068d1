"""Converts a Flan-T5 checkpoint to GGUF."""

from pathlib import Path

import gguf

from decisiond_worker.convert.architecture import add_architecture, read_architecture
from decisiond_worker.convert.files import require_files, write_gguf
from decisiond_worker.convert.tensors import add_tensors
from decisiond_worker.convert.vocabulary import add_vocabulary


def convert_checkpoint(checkpoint: Path, output: Path, name: str) -> None:
    require_files(checkpoint, ("config.json", "model.safetensors", "spiece.model"))
    architecture = read_architecture(checkpoint / "config.json")
    writer = gguf.GGUFWriter(None, "t5")
    writer.add_name(name)
    add_architecture(writer, architecture)
    add_vocabulary(writer, checkpoint / "spiece.model", architecture.vocab_size)
    add_tensors(writer, checkpoint / "model.safetensors", architecture)
    write_gguf(writer, output)
