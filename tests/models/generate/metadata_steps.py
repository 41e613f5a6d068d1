"""Writes a model with only those steps of the converter that describe its architecture and vocabulary."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .upstream import Upstream, checkpoint_folder, save
from .vocabulary import Vocabulary
from .weights import SEED, FileWeights, Weights


@contextmanager
def writing(
    upstream: Upstream,
    target: Path,
    converter: str,
    config: dict,
    vocabulary: Vocabulary | None = None,
    *,
    files: dict[str, dict] | None = None,
    matrix_type: str = "F32",
    checkpoint_layers: int = 0,
) -> Iterator[Weights]:
    """Yield the weights to fill in, and then write `target`. A projector has no vocabulary.

    `checkpoint_layers` is for a converter that counts layers from the names of the checkpoint's tensors.
    """
    weights = FileWeights(target.name)
    yield weights

    converter_class = _without_weights(upstream.converter(converter), vocabulary, checkpoint_layers)
    with checkpoint_folder(target.stem, {"config.json": config, **(files or {})}) as folder:
        conversion = converter_class(folder, upstream.file_type(matrix_type), target)
        writer = conversion.gguf_writer
        conversion.set_type()
        conversion.set_gguf_parameters()
        writer.add_quantization_version(upstream.gguf.GGML_QUANT_VERSION)
        if vocabulary:
            conversion.set_vocab()
    writer.add_name(f"{target.stem} (random weights, seed {SEED})")
    for name, values in weights.tensors.items():
        upstream.add_tensor(writer, name, values, matrix_type if name in weights.matrices else "F32")
    save(writer, target)


def _without_weights(base: type, vocabulary: Vocabulary | None, layers: int) -> type:
    class WithoutWeights(base):
        model_arch = base.model_arch

        def index_tensors(self, *args, **kwargs):
            return {f"model.layers.{number}.weight": None for number in range(layers)}

        def _set_vocab_sentencepiece(self):
            # Llama's converter tries each kind of vocabulary in turn.
            raise FileNotFoundError

        _set_vocab_llama_hf = _set_vocab_sentencepiece

        def _set_vocab_gpt2(self):
            vocabulary.write(self.gguf_writer)

    return WithoutWeights
