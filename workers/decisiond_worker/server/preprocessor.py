"""Preprocesses large requests in a thread, so that the batch loop does not wait for them."""

import os
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NoReturn

from decisiond_worker.families.base import Family
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import Question
from decisiond_worker.server.request_state import Preprocessed, preprocess_in_steps

# Up to these sizes, preprocessing takes a few milliseconds at most, and a thread would add more latency than it hides.
_MAX_INLINE_BYTES = 16 * 1024
_MAX_INLINE_QUESTIONS = 32
_MAX_INLINE_VALUES = 64


def is_large_request(request: EngineRequest) -> bool:
    if len(request.questions) > _MAX_INLINE_QUESTIONS or request.media:
        return True
    num_bytes = len(request.state)
    for question in request.questions:
        if question.speech or (question.output_schema and _count_values(question) > _MAX_INLINE_VALUES):
            return True
        num_bytes += question.size
    return num_bytes > _MAX_INLINE_BYTES


def _count_values(question: Question) -> int:
    return sum(len(field.values) for field in question.output_schema.scored_fields) if question.output_schema else 0


class BackgroundPreprocessor:
    """`run` is the thread's function. The batch loop calls the other methods, and polls `fileno()` for results."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._requests: SimpleQueue[EngineRequest] = SimpleQueue()
        self._results: SimpleQueue[Preprocessed] = SimpleQueue()
        self._active_ids: set[int] = set()
        self._read_descriptor, self._write_descriptor = os.pipe()

    def fileno(self) -> int:
        return self._read_descriptor

    def submit_request(self, request: EngineRequest) -> None:
        self._active_ids.add(request.request_id)
        self._requests.put(request)

    def remove_request(self, request_id: int) -> bool:
        """Stop preprocessing the request, and return whether it was active."""
        was_active = request_id in self._active_ids
        self._active_ids.discard(request_id)
        return was_active

    def receive_result(self) -> Preprocessed | None:
        """Return the next result, or None if its request was removed."""
        os.read(self._read_descriptor, 1)
        result = self._results.get()
        return result if self.remove_request(result.request_id) else None

    def run(self) -> NoReturn:
        """Take one question of each request in turn, so that no request waits for the whole of another."""
        in_progress: deque[tuple[int, Iterator[Preprocessed | None]]] = deque()
        while True:
            while not (in_progress and self._requests.empty()):
                request = self._requests.get()
                in_progress.append((request.request_id, preprocess_in_steps(self._family, request)))
            request_id, steps = in_progress.popleft()
            if request_id not in self._active_ids:
                continue
            if result := next(steps):
                self._results.put(result)
                os.write(self._write_descriptor, b"\0")
            else:
                in_progress.append((request_id, steps))
