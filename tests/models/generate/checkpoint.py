"""Writes a model by giving the converter a whole made-up checkpoint, its tokenizer files included."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from .tokenizer_files import Tokenizer
from .upstream import Upstream, checkpoint_folder, projector_path, save
from .weights import FamilyWeights, Weights


@dataclass
class Checkpoint:
    converter: str
    config: dict
    tokenizer: Tokenizer
    weights: Weights
    files: dict[str, dict] = field(default_factory=dict)
    build_projector: Callable[[Weights], Checkpoint] | None = None


def write_tiny(upstream: Upstream, target: Path, build: Callable[[Upstream, Weights], Checkpoint]) -> None:
    family = target.stem
    model = build(upstream, FamilyWeights(family))
    convert(upstream, model, target, f"tiny-{family}")
    if model.build_projector:
        convert(upstream, model.build_projector(FamilyWeights(family)), projector_path(target), f"tiny-{family}")


def convert(upstream: Upstream, checkpoint: Checkpoint, target: Path, title: str, matrix_type: str = "F32") -> None:
    converter = upstream.converter(checkpoint.converter)
    config = {"architectures": [converter.__name__], **checkpoint.config}
    with (
        checkpoint_folder(title, {"config.json": config, **checkpoint.files}) as folder,
        _without_transformers(upstream, checkpoint.tokenizer),
    ):
        conversion = converter.__new__(converter)
        conversion.dir_adapter = folder  # The constructor that `Upstream` removed would have set it.
        conversion.__init__(folder, upstream.file_type(matrix_type), target, hparams=config, model_name=title)
        conversion.model_tensors["score.weight"] = None  # The OCR model's converter checks that its head is there.
        for name, values in checkpoint.weights.tensors.items():
            stays_f32 = matrix_type == "F32" or conversion._tensor_requires_f32(name, _block_number(name), values.ndim)
            upstream.add_tensor(conversion.gguf_writer, name, values, "F32" if stays_f32 else matrix_type)
        conversion.prepare_metadata(vocab_only=False)
    save(conversion.gguf_writer, target)


def _without_transformers(upstream: Upstream, tokenizer: Tokenizer):
    """Patches the base class, so that the overrides of each family's converter still apply."""

    def get_vocab_base(conversion):
        return tokenizer.tokens, list(tokenizer.kind_by_token.values()), conversion.get_vocab_base_pre(None)

    return patch.multiple(
        upstream.converter("base.TextModel"),
        get_vocab_base=get_vocab_base,
        get_vocab_base_pre=lambda *_: tokenizer.pre_tokenizer,
    )


def _block_number(tensor_name: str) -> int | None:
    match = re.search(r"blk\.(\d+)\.", tensor_name)
    return int(match[1]) if match else None
