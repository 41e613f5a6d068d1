"""Exact answers, kept and shared. A key covers the tenant, the weights and everything that the model is shown."""

import asyncio
import math
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import msgspec
from cachetools import TLRUCache
from msgspec.structs import replace

from decisiond.backends.base import Backend, Terms
from decisiond.config.schema import AnswerCacheConfig
from decisiond.decisions import Decision, DecisionRequest, HostedAnswer, Usage
from decisiond.errors import Overloaded
from decisiond_worker.protocol.types import Answer, Question

_ENTRY_BYTES, _ANSWER_BYTES, _PROBABILITY_BYTES = 600, 300, 32
_BULK_PART = 8
_LEAST_USEFUL_S = 0.05
# A request that waits for another's answer is in no queue, so it is bounded here.
_MOST_WAITING_BYTES, _WAITER_BYTES = 128 * 2**20, 16 * 2**10
# One family shows a question's id in place of these.
_EMPTY_INSTRUCTIONS = (b'""', b"{}", b"[]")


class _Entry(NamedTuple):
    """The answers to one question, or to a whole request with its usage."""

    answers: Sequence[Answer]
    usage: Usage | None
    ttl_s: float


class AnswerCache:
    def __init__(self, config: AnswerCacheConfig) -> None:
        self.config = config
        bulk_bytes = config.max_bytes // _BULK_PART
        # Apart, so that a file of a million rows does not push out what interactive callers repeat.
        self._interactive, self._bulk = _entries(config.max_bytes - bulk_bytes), _entries(bulk_bytes)
        self._waiting_bytes = 0
        self._in_flight: dict[bytes, asyncio.Future[dict[bytes, _Entry]]] = {}

    @property
    def held_bytes(self) -> float:
        return self._interactive.currsize + self._bulk.currsize

    async def decide(self, backend: Backend, request: DecisionRequest, terms: Terms) -> tuple[Decision, int]:
        """The decision, and how many of its questions the backend was not asked."""
        if not self.config.max_bytes:
            return await backend.decide(request, terms), 0
        deadline = time.monotonic() + terms.seconds
        is_whole = not backend.has_independent_questions
        keys = _keys(backend.weights_id, request, is_whole)
        found: dict[bytes, _Entry] = {}
        waiter_bytes = request.size + _WAITER_BYTES
        spent, asked, has_waited = Usage(), 0, False
        while missing := self._look_up(keys, found):
            terms = replace(terms, seconds=deadline - time.monotonic(), is_rushed=True) if has_waited else terms
            if has_waited and terms.seconds < _LEAST_USEFUL_S:
                raise TimeoutError
            has_waited = True
            ours = {key: index for key, index in missing.items() if key not in self._in_flight}
            if not ours and self._waiting_bytes + waiter_bytes > _MOST_WAITING_BYTES:
                raise Overloaded("Too many identical requests are waiting; try again shortly", 1)
            if ours:
                part = request if is_whole else request.only(list(ours.values()))
                spent += await self._fetch(backend, part, list(ours), is_whole, terms, found)
                asked += len(part.questions)
            else:
                # If that caller fails or leaves, these are missing again, and are asked here.
                self._waiting_bytes += waiter_bytes
                try:
                    async with asyncio.timeout(terms.seconds):
                        shared = await asyncio.shield(self._in_flight[next(iter(missing))])
                finally:
                    self._waiting_bytes -= waiter_bytes
                found |= {key: shared[key] for key in missing.keys() & shared.keys()}
        answers = [answer for key in keys for answer in found[key].answers]
        usage = found[keys[0]].usage or Usage.of(answers, 0)
        cost = None if usage.cost is None else spent.cost or 0.0
        decision = Decision(backend.name, answers, replace(usage, computed_tokens=spent.computed_tokens, cost=cost))
        return decision, len(answers) - asked

    def _look_up(self, keys: Sequence[bytes], found: dict[bytes, _Entry]) -> dict[bytes, int]:
        missing: dict[bytes, int] = {}
        for index, key in enumerate(keys):
            if entry := found.get(key) or self._interactive.get(key) or self._bulk.get(key):
                found[key] = entry
            else:
                missing.setdefault(key, index)
        return missing

    async def _fetch(
        self,
        backend: Backend,
        request: DecisionRequest,
        keys: list[bytes],
        is_whole: bool,
        terms: Terms,
        found: dict[bytes, _Entry],
    ) -> Usage:
        fetched: dict[bytes, _Entry] = {}
        done: asyncio.Future[dict[bytes, _Entry]] = asyncio.get_running_loop().create_future()
        self._in_flight.update(dict.fromkeys(keys, done))
        weights_id = backend.weights_id
        try:
            decision = await backend.decide(request, terms)
            ttl_s = self.config.remote_ttl_s if backend.is_remote else math.inf
            entries = (
                [_Entry(decision.answers, decision.usage, ttl_s)]
                if is_whole
                else [_Entry([answer], None, ttl_s) for answer in decision.answers]
            )
            fetched = dict(zip(keys, entries, strict=True))
            found |= fetched
            if backend.weights_id == weights_id:
                kept = self._bulk if terms.is_bulk else self._interactive
                kept.update((key, entry) for key, entry in fetched.items() if _size(entry) <= kept.maxsize)
            return decision.usage
        finally:
            for key in keys:
                del self._in_flight[key]
            done.set_result(fetched)


def _entries(max_bytes: int) -> TLRUCache[bytes, _Entry]:
    return TLRUCache(max_bytes, lambda _, entry, now: now + entry.ttl_s, time.monotonic, _size)


def _keys(weights_id: str, request: DecisionRequest, is_whole: bool) -> list[bytes]:
    encode = msgspec.msgpack.encode
    shared = sha256(
        encode((request.tenant, weights_id, request.truncate, request.state, [item.digest for item in request.media]))
    )
    asked = zip(request.question_ids, request.questions, strict=True)
    parts = [
        _shown(question, id_ if is_whole or question.instructions in _EMPTY_INSTRUCTIONS else None)
        for id_, question in asked
    ]
    keys = []
    for part in [parts] if is_whole else parts:
        digest = shared.copy()
        digest.update(encode((is_whole, part)))
        keys.append(digest.digest())
    return keys


def _shown(question: Question, question_id: str | None) -> tuple[object, ...]:
    speech = question.speech.digest if question.speech else None
    return (
        question_id,
        question.type,
        question.instructions,
        question.keys,
        question.descriptions,
        speech,
        question.output_schema,
    )


def _size(entry: _Entry) -> int:
    # Parsed JSON takes several times its text.
    hosted = sum(
        8 * len(msgspec.json.encode(answer.fields)) for answer in entry.answers if isinstance(answer, HostedAnswer)
    )
    filled = sum(
        4 * len(msgspec.msgpack.encode(answer.structured_output))
        for answer in entry.answers
        if answer.structured_output
    )
    return (
        _ENTRY_BYTES
        + hosted
        + filled
        + sum(_ANSWER_BYTES + _PROBABILITY_BYTES * len(answer.probabilities) for answer in entry.answers)
    )
