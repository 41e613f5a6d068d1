"""The sizes of a model, and how strongly its parts write."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    layers: str  # One letter a layer: c for a short convolution, a for attention, s for sliding-window attention.
    width: int = 128
    heads: int = 4
    key_value_heads: int = 2
    feed_forward_width: int = 192

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def key_value_width(self) -> int:
        return self.key_value_heads * self.head_size

    def config(self, vocabulary_size: int) -> dict:
        return {
            "hidden_size": self.width,
            "num_hidden_layers": len(self.layers),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_value_heads,
            "intermediate_size": self.feed_forward_width,
            "vocab_size": vocabulary_size,
        }


@dataclass(frozen=True)
class Gains:
    """Standard deviations, where the token embeddings have 1. They decide how far one changed word moves an answer."""

    attention_scores: float
    attention: float
    logits: float
    convolution: float = 1.0
    feed_forward: float = 1.0
