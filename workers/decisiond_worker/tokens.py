"""Token sequences, held as strings with one code point per token.

The engine slices, sorts, hashes and compares prefixes of long prompts before every batch. A string does all of that in
C, in units of tokens, and every vocabulary fits in the lower half of Unicode.
"""

from collections.abc import Iterable
from hashlib import shake_128

import numpy as np
from numpy.typing import NDArray

Tokens = str

_FIRST_MEDIA_ID = 2**19
_FIRST_MEDIA_TOKEN = chr(_FIRST_MEDIA_ID)


def from_ids(ids: Iterable[int]) -> Tokens:
    return "".join(map(chr, ids))


def to_ids(tokens: Tokens) -> tuple[int, ...]:
    return tuple(map(ord, tokens))


def from_array(ids: NDArray[np.int32]) -> Tokens:
    return ids.astype("<i4", copy=False).tobytes().decode("utf-32-le", "surrogatepass")


def to_array(tokens: Tokens) -> NDArray[np.int32]:
    return np.frombuffer(tokens.encode("utf-32-le", "surrogatepass"), "<i4")


def find_common_prefix_length(first: Tokens, second: Tokens, min_length: int = 0) -> int:
    """Return the number of equal leading tokens, given that the first `min_length` are equal."""
    if first.startswith(second):
        return len(second)
    low, high = min_length, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def make_placeholder_tokens(identity: bytes, count: int) -> Tokens:
    """Return pseudo-random tokens for the embedding rows of a media chunk, so that media is cached as text is."""
    bits = np.frombuffer(shake_128(identity).digest(4 * count), "<i4")
    return from_array((bits & (_FIRST_MEDIA_ID - 1) | _FIRST_MEDIA_ID).astype(np.int32))


def is_media(token: Tokens) -> bool:
    return token >= _FIRST_MEDIA_TOKEN


def align_to_media_boundary(tokens: Tokens, length: int) -> int:
    """Return `length`, or the start of the placeholder tokens that it divides.

    The first placeholder tokens of two different images can be equal by chance, so they are no common prefix.
    """
    if is_media(tokens[length : length + 1]):
        while length and is_media(tokens[length - 1]):
            length -= 1
    return length
