"""A key that stays the same as a conversation grows, and differs between conversations. No I/O.

A proxy hashes it to choose a backend. Every front must give the same key, so it depends on the request alone.
"""

from collections.abc import Iterator
from hashlib import blake2b

import msgspec

from decisiond.decisions import DecisionRequest

# A text that grows to this length changes its key on the way, but is cheap to compute again until then.
_TEXT_BYTES = 512
_LARGE_FIELD_BYTES = 128
_PREAMBLE_ROLES = ("system", "developer")


def prefix_key(request: DecisionRequest) -> str:
    digest = blake2b(request.tenant.encode(), digest_size=8)
    for item in request.media[:1]:
        digest.update(item.digest)
    for part in _opening(msgspec.json.decode(request.state)):
        digest.update(msgspec.json.encode(part))
    return digest.hexdigest()


def _opening(state: object) -> Iterator[object]:
    if isinstance(state, list):
        for entry in state:
            yield entry
            if not (isinstance(entry, dict) and entry.get("role") in _PREAMBLE_ROLES):
                return
    elif isinstance(state, dict):
        # A list is likely the conversation, and a long text a policy or a document that others ask about too.
        large = sorted(filter(_is_large, state.values()), key=lambda value: not isinstance(value, list))
        yield from _opening(large[0] if large else str(state))
    else:
        yield str(state)[:_TEXT_BYTES]


def _is_large(value: object) -> bool:
    return len(msgspec.json.encode(value)) >= _LARGE_FIELD_BYTES
