"""The converter and the data files in llama.cpp's source folder."""

import importlib
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np

from .bpe import NORMAL, Bpe


class Upstream:
    def __init__(self, root: Path):
        self.root = root
        self.torch = MagicMock()
        self._bpes: dict[str, Bpe] = {}
        sys.dont_write_bytecode = True  # The source folder stays as it was unpacked.
        sys.path[:0] = [str(root / "gguf-py"), str(root)]
        self.gguf = importlib.import_module("gguf")
        transformers = MagicMock()
        # When this fails, the converter reads config.json as it is.
        transformers.AutoConfig.from_pretrained.side_effect = OSError("transformers is mocked")
        sys.modules.update(torch=self.torch, transformers=transformers, sentencepiece=MagicMock())
        # This constructor would download the base model of a LoRA release.
        del self.converter("lev._DecisionLoraMixin").__init__
        logging.disable(logging.WARNING)

    def converter(self, name: str) -> type:
        """The class `conversion.<name>`."""
        module_name, class_name = name.split(".")
        return getattr(importlib.import_module(f"conversion.{module_name}"), class_name)

    def chat_template(self, name: str) -> str:
        return (self.root / "models" / "templates" / name).read_text(encoding="utf-8")

    def bpe(self, name: str) -> Bpe:
        """The ordinary tokens and the merges of one of the vocabularies that llama.cpp tests with."""
        if name not in self._bpes:
            reader = self.gguf.GGUFReader(self.root / "models" / f"ggml-vocab-{name}.gguf")
            tokens, kinds, merges = (
                reader.fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
            )
            ordinary = [token for token, kind in zip(tokens, kinds, strict=True) if kind == NORMAL]
            self._bpes[name] = Bpe(ordinary, [tuple(merge.split(" ")) for merge in merges])
        return self._bpes[name]

    def tensor_name(self, kind: str, block: int) -> str:
        return self.gguf.TENSOR_NAMES[self.gguf.MODEL_TENSOR[kind]].format(bid=block)

    def file_type(self, matrix_type: str):
        return self.gguf.LlamaFileType["ALL_F32" if matrix_type == "F32" else f"MOSTLY_{matrix_type}"]

    def add_tensor(self, writer, name: str, values: np.ndarray, type_name: str) -> None:
        kind = self.gguf.GGMLQuantizationType[type_name]
        writer.add_tensor(name, self.gguf.quants.quantize(values, kind), raw_dtype=kind)


@contextmanager
def checkpoint_folder(name: str, files: dict[str, dict]) -> Iterator[Path]:
    """A checkpoint that has JSON files but no weights."""
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, name)
        for file, content in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(json.dumps(content), encoding="utf-8")
        yield folder


def save(writer, target: Path) -> None:
    writer.write_header_to_file(path=target)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def projector_path(model: Path) -> Path:
    return model.with_suffix(".mmproj.gguf")
