"""Requests that were running when a worker was lost. They are known by content, since callers send them again."""

from hashlib import blake2b

import msgspec
from cachetools import TTLCache

from decisiond.decisions import DecisionRequest
from decisiond.errors import CannotTake

_REMEMBERED = 4096
_REMEMBERED_S = 600


class Quarantine:
    def __init__(self) -> None:
        self._suspects: TTLCache[bytes, int] = TTLCache(_REMEMBERED, _REMEMBERED_S)
        self._killers: TTLCache[bytes, None] = TTLCache(_REMEMBERED, _REMEMBERED_S)

    def workers_lost(self, request: DecisionRequest) -> int:
        """Raises for a request that is known to kill workers."""
        if not (self._suspects or self._killers):
            return 0
        fingerprint = _fingerprint(request)
        if fingerprint in self._killers:
            raise _refusal()
        return self._suspects.get(fingerprint, 0)

    def suspect(self, request: DecisionRequest, workers_lost: int) -> None:
        self._suspects[_fingerprint(request)] = workers_lost

    def acquit(self, request: DecisionRequest) -> None:
        self._suspects.pop(_fingerprint(request), None)

    def convict(self, request: DecisionRequest) -> CannotTake:
        self._killers[_fingerprint(request)] = None
        return _refusal()


def _fingerprint(request: DecisionRequest) -> bytes:
    content = request.tenant, request.state, request.questions, [item.digest for item in request.media]
    return blake2b(msgspec.msgpack.encode(content)).digest()


def _refusal() -> CannotTake:
    message = "This request crashed or hung the model's worker, also when run alone; change it, and tell the operator"
    return CannotTake.at((), message, "kills_worker")
