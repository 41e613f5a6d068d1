"""A thread-safe LRU cache that is bounded in bytes."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable

from decisiond_worker.protocol.types import Question

# The dictionary slot, the key tuple and the fixed-size objects of one entry.
_ENTRY_OVERHEAD_BYTES = 512


class LruCache[Key: Hashable, Value]:
    """A request does a dozen lookups, and a `cachetools` lookup makes four Python calls where this makes one."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Key, value: Value, num_bytes: int) -> None:
        """`num_bytes` is the size of `key` and `value`. An entry larger than `max_bytes` is not stored."""
        num_bytes += _ENTRY_OVERHEAD_BYTES
        with self._lock:
            # Two threads can miss on the same key.
            if num_bytes > self.max_bytes or key in self._entries:
                return
            self._entries[key] = value, num_bytes
            self.num_bytes += num_bytes
            while self.num_bytes > self.max_bytes:
                _, (_, evicted_bytes) = self._entries.popitem(last=False)
                self.num_bytes -= evicted_bytes


def estimate_bytes(value: object) -> int:
    """Return the memory size of `value`, including the contents of dictionaries, lists, tuples and questions."""
    num_bytes, pending = 0, [value]
    while pending:
        item = pending.pop()
        num_bytes += sys.getsizeof(item)
        if isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, Question):
            pending += item.instructions, item.keys, item.descriptions
    return num_bytes
