"""A SentencePiece unigram model, as GGUF metadata."""

from pathlib import Path
from typing import NamedTuple

import gguf
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece import sentencepiece_model_pb2

from decisiond_worker.convert.errors import CheckpointError

NUM_SENTINELS = 100
# llama.cpp matches even unused tokens in text. With this score, any other segmentation is preferred.
UNREACHABLE_SCORE = -1e9


class Token(NamedTuple):
    text: str
    score: float
    token_type: gguf.TokenType


def add_vocabulary(writer: gguf.GGUFWriter, path: Path, num_embedding_rows: int) -> None:
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]  # protobuf builds it on import
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError as error:
        raise CheckpointError(f"{path.name} is not a SentencePiece model") from error
    trainer_spec, normalizer = model.trainer_spec, model.normalizer_spec
    if not model.pieces or trainer_spec.model_type != trainer_spec.UNIGRAM:
        raise CheckpointError(f"{path.name} is not a SentencePiece unigram model")

    # SentencePiece and GGUF use the same numbers for token types.
    tokens = [Token(piece.piece, piece.score, gguf.TokenType(piece.type)) for piece in model.pieces]
    # T5's sentinels follow the pieces in descending order. As control tokens, client text never produces them.
    tokens += [Token(f"<extra_id_{number}>", 0.0, gguf.TokenType.CONTROL) for number in reversed(range(NUM_SENTINELS))]
    if len(tokens) > num_embedding_rows:
        raise CheckpointError(f"{path.name} needs {len(tokens)} tokens, but the model has {num_embedding_rows}")
    unused_rows = range(len(tokens), num_embedding_rows)
    tokens += [Token(f"<unused_{row}>", UNREACHABLE_SCORE, gguf.TokenType.UNUSED) for row in unused_rows]

    writer.add_tokenizer_model("t5")
    writer.add_token_list([token.text for token in tokens])
    writer.add_token_scores([token.score for token in tokens])
    writer.add_token_types([token.token_type for token in tokens])
    writer.add_pad_token_id(trainer_spec.pad_id)
    writer.add_eos_token_id(trainer_spec.eos_id)
    writer.add_unk_token_id(trainer_spec.unk_id)
    writer.add_add_bos_token(False)
    writer.add_add_eos_token(True)
    writer.add_precompiled_charsmap(normalizer.precompiled_charsmap)
    writer.add_add_space_prefix(normalizer.add_dummy_prefix)
    writer.add_remove_extra_whitespaces(normalizer.remove_extra_whitespaces)
