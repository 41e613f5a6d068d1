"""Seeded random tensors. A tensor's values depend only on its own name and on its owner's."""

import zlib
from abc import ABC, abstractmethod

import numpy as np

SEED = 0

Dimensions = tuple[int, ...]


class Weights(ABC):
    """Collects tensors in the order in which the file will have them."""

    bias_deviation: float
    bias_precedes_matrix: bool

    def __init__(self, owner: str):
        self._owner = owner
        self.tensors: dict[str, np.ndarray] = {}
        self.matrices: set[str] = set()

    @abstractmethod
    def random(self, name: str, shape: Dimensions, deviation: float, mean: float = 0.0) -> np.ndarray:
        """The values for a name, without adding a tensor."""

    def normal(self, name: str, shape: Dimensions, deviation: float, mean: float = 0.0) -> None:
        self.tensors[name] = self.random(name, shape, deviation, mean)

    def matrix(self, name: str, shape: Dimensions, deviation: float) -> None:
        self.normal(name, shape, deviation)
        self.matrices.add(name)

    def linear(self, name: str, inputs: int, outputs: int, gain: float = 1.0, *, bias: bool = False) -> None:
        if bias and self.bias_precedes_matrix:
            self._bias(name, outputs)
        self.matrix(f"{name}.weight", (outputs, inputs), gain / inputs**0.5)
        if bias and not self.bias_precedes_matrix:
            self._bias(name, outputs)

    def norm(self, name: str, width: int, gain: float = 1.0, *, bias: bool = False) -> None:
        self.normal(f"{name}.weight", (width,), 0.1 * gain, gain)
        if bias:
            self._bias(name, width)

    def gated_feed_forward(self, block: str, width: int, inner_width: int, gain: float) -> None:
        self.linear(f"{block}.ffn_gate", width, inner_width)
        self.linear(f"{block}.ffn_up", width, inner_width)
        self.linear(f"{block}.ffn_down", inner_width, width, gain)

    def _bias(self, name: str, width: int) -> None:
        self.normal(f"{name}.bias", (width,), self.bias_deviation)


class FileWeights(Weights):
    """The owner is a file's name."""

    bias_deviation = 0.05
    bias_precedes_matrix = False

    def random(self, name: str, shape: Dimensions, deviation: float, mean: float = 0.0) -> np.ndarray:
        generator = np.random.default_rng([SEED, zlib.crc32(f"{self._owner}/{name}".encode())])
        return generator.standard_normal(shape, dtype=np.float32) * np.float32(deviation) + np.float32(mean)


class FamilyWeights(Weights):
    """The owner is a family's name, for the model and its projector alike."""

    bias_deviation = 0.1
    bias_precedes_matrix = True

    def random(self, name: str, shape: Dimensions, deviation: float, mean: float = 0.0) -> np.ndarray:
        generator = np.random.RandomState([SEED, zlib.crc32(self._owner.encode()), zlib.crc32(name.encode())])
        return (mean + deviation * generator.standard_normal(shape)).astype(np.float32)
