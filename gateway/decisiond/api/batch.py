"""Many states with one set of questions. Each is decided as a request of its own, as bulk work."""

import asyncio
import time
from collections import deque
from dataclasses import replace
from hashlib import sha256
from typing import Any

from pydantic import BaseModel, Field

from decisiond import metrics
from decisiond.api import systemone
from decisiond.api.batch_request import Batch, BatchBody, parse_batch
from decisiond.api.batch_window import Window
from decisiond.api.call import Call, Endpoint
from decisiond.api.error_shapes import systemone_error
from decisiond.api.exchange import CALLER_LEFT
from decisiond.api.systemone_reply import SystemOneReply
from decisiond.backends.pool.local import LocalModel
from decisiond.decisions import DecisionRequest
from decisiond.errors import Fault, GatewayError, InvalidRequest, Overloaded
from decisiond.routing.route import Route

_ANSWERED = 200
_FINGERPRINT_DIGITS = 16


class StateError(BaseModel):
    """The status and the body that this state would have got from /v1/systemone."""

    status: int
    detail: list[dict[str, Any]] | dict[str, str]
    retry_after_s: float | None = None


class BatchReply(BaseModel):
    results: list[SystemOneReply | StateError] = Field(description="One for each state, in order.")
    x_fingerprint: str = Field(description="Changes when the models behind the name do.")


async def answer(call: Call) -> object:
    batch = await call.parse(parse_batch)
    route = call.route(batch.model)
    call.exchange.route = metrics.RequestMetrics(route.name, is_bulk=True)
    call.exchange.count(states=len(batch.requests), failed_states=0)
    return {"results": await _Run(call, route, batch).results(), "x_fingerprint": _fingerprint(route)}


class _Run:
    def __init__(self, call: Call, route: Route, batch: Batch) -> None:
        self._call, self._route = call, route
        self._count = len(batch.requests)
        self._results: dict[int, object] = {}
        self._waiting: deque[tuple[int, DecisionRequest]] = deque()
        self._window = Window()
        self._one_ended = asyncio.Event()
        for index, request in enumerate(batch.requests):
            if isinstance(request, InvalidRequest):
                self._fail(index, request)
            else:
                self._waiting.append((index, request))

    async def results(self) -> list[object]:
        try:
            async with asyncio.TaskGroup() as group:
                while len(self._results) < self._count:
                    while self._waiting and self._window.has_room:
                        index, request = self._waiting.popleft()
                        self._window.enter(request.text_size)
                        group.create_task(self._decide(index, request))
                    await self._one_ended.wait()
                    self._one_ended.clear()
        except asyncio.CancelledError:
            metrics.BULK_STATES.labels(self._route.name, CALLER_LEFT).inc(self._count - len(self._results))
            raise
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [self._results[index] for index in range(self._count)]

    async def _decide(self, index: int, request: DecisionRequest) -> None:
        started = time.monotonic()
        try:
            decision = await self._call.decide(self._route, request, is_bulk=True)
        except GatewayError as error:
            if isinstance(error, Overloaded) and self._window.narrow_for_full_queue():
                self._waiting.appendleft((index, request))
            else:
                self._fail(index, error)
        else:
            self._window.note_answer(time.monotonic() - started)
            self._record(index, _ANSWERED, systemone.response_body(request, decision))
        self._window.leave(request.text_size)
        self._one_ended.set()

    def _fail(self, index: int, error: GatewayError) -> None:
        if isinstance(error, InvalidRequest):
            error = InvalidRequest([_within_states(fault, index) for fault in error.faults])
        status, body = systemone_error(error)
        advice = {} if error.retry_after_s is None else {"retry_after_s": error.retry_after_s}
        self._call.exchange.count(failed_states=1)
        self._record(index, status, {"status": status, **body, **advice})

    def _record(self, index: int, status: int, result: object) -> None:
        self._results[index] = result
        metrics.BULK_STATES.labels(self._route.name, status).inc()


def _within_states(fault: Fault, index: int) -> Fault:
    if fault.location[:1] not in ((), ("state",)):
        return fault
    return replace(fault, location=("states", index, *fault.location[1:]))


def _fingerprint(route: Route) -> str:
    backends = (target.backend for target in route.targets)
    parts = [each.fingerprint if isinstance(each, LocalModel) else each.listing().description for each in backends]
    return sha256(repr([route.name, *parts]).encode()).hexdigest()[:_FINGERPRINT_DIGITS]


ENDPOINT = Endpoint(
    "/v1/systemone/batch", "Answer the same questions about many states", BatchBody, BatchReply, answer, systemone_error
)
