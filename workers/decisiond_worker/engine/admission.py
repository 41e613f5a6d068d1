"""Limits the requests that generate at once. More than the cache holds would evict each other at every token."""

from collections import Counter
from typing import NamedTuple

from decisiond_worker.runners.base import RunnerLimits

# The schema, the context, the reply so far, and one spare for other requests.
_SEQUENCES_PER_REQUEST = 4


class _Reservation(NamedTuple):
    cache_namespace: str
    num_slots: int


class GenerationAdmission:
    def __init__(self, limits: RunnerLimits) -> None:
        self._num_slots = limits.num_kv_slots
        self._max_num_running = limits.max_num_seqs // _SEQUENCES_PER_REQUEST
        self._waiting: dict[int, _Reservation] = {}
        self._running: dict[int, _Reservation] = {}

    def add_request(self, request_id: int, cache_namespace: str, num_slots: int) -> list[int]:
        """Return the ids of the requests to start now."""
        self._waiting[request_id] = _Reservation(cache_namespace, num_slots)
        return self._admit_requests()

    def remove_request(self, request_id: int) -> list[int]:
        """Return the ids of the requests to start now."""
        is_known = self._running.pop(request_id, None) or self._waiting.pop(request_id, None)
        return self._admit_requests() if is_known else []

    def _admit_requests(self) -> list[int]:
        admitted_ids = []
        while self._waiting:
            running_counts = Counter(reservation.cache_namespace for reservation in self._running.values())
            request_id, reservation = min(self._waiting.items(), key=lambda item: running_counts[item[1][0]])
            num_slots = reservation.num_slots + sum(running.num_slots for running in self._running.values())
            if self._running and (num_slots > self._num_slots or len(self._running) >= self._max_num_running):
                break
            self._running[request_id] = self._waiting.pop(request_id)
            admitted_ids.append(request_id)
        return admitted_ids
