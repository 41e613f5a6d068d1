"""Which states a worker probably has warm. A wrong guess costs time and never changes an answer."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from zlib import crc32

BLOCK_BYTES = 128
_JSON_CLOSERS = b'"]}'


def block_hashes(tenant: str, state: bytes) -> list[int]:
    """Each hash covers its block and all before it, so two states agree for as long as their starts do."""
    # A conversation grows in front of its closing brackets.
    text = memoryview(state.rstrip(_JSON_CLOSERS))
    chained = crc32(tenant.encode())
    return [
        chained := crc32(text[end - BLOCK_BYTES : end], chained)
        for end in range(BLOCK_BYTES, len(text) + 1, BLOCK_BYTES)
    ]


class WarmBlocks:
    """With each block, the tokens' worth of waiting that requests have done for its sake."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._waited: OrderedDict[int, float] = OrderedDict()

    def depth(self, blocks: Sequence[int]) -> int:
        return bisect_left(blocks, True, key=lambda block: block not in self._waited)

    def waited_for(self, block: int) -> float:
        return self._waited[block]

    def add_wait(self, block: int, tokens: float) -> None:
        self._waited[block] += tokens

    def remember(self, blocks: Sequence[int]) -> None:
        # From the end, so that a state's end is forgotten before its start and `depth` may bisect.
        for block in reversed(blocks[: self._capacity]):
            self._waited[block] = self._waited.pop(block, 0.0)
        while len(self._waited) > self._capacity:
            self._waited.popitem(last=False)
