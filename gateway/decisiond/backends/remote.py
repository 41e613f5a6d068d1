"""What all models on another server have: a connection pool, a breaker, and a listing from the configuration."""

import logging
import secrets
import time
from abc import ABC, abstractmethod
from datetime import date

import aiohttp

from decisiond import metrics
from decisiond.backends.base import Listing, Terms
from decisiond.backends.hosted.replies import Outcome
from decisiond.breaker import Breaker
from decisiond.config.providers import rules_of
from decisiond.config.schema import HostedConfig
from decisiond.decisions import Decision, DecisionRequest
from decisiond.errors import Unavailable
from decisiond.logs import log_event


class RemoteModel(ABC):
    is_remote = True
    has_independent_questions = False

    def __init__(self, name: str, config: HostedConfig, key: str | None, content_type: str) -> None:
        self.name, self.config, self.key = name, config, key
        self.is_local = config.is_own
        self.weights_id = secrets.token_hex(8)
        self.breaker = Breaker()
        self._rules = rules_of(config)
        self.fall_back_after_s = self._rules.fall_back_after_s
        self._outcomes = {outcome: metrics.UPSTREAM_CALLS.labels(name, outcome) for outcome in Outcome}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Content-Type": content_type} | ({"Authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )

    @property
    def is_usable(self) -> bool:
        return not self.breaker.wait_s(time.monotonic())

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @abstractmethod
    def might_take(self, request: DecisionRequest) -> bool: ...

    @abstractmethod
    async def decide(self, request: DecisionRequest, terms: Terms) -> Decision: ...

    def listing(self) -> Listing:
        config = self.config
        description = config.description or f"{config.model or 'A model'}, on another server ({config.provider})"
        return Listing(description, config.release_date or date.today(), self._rules.media)

    async def close(self) -> None:
        await self._session.close()

    def _check_breaker(self) -> None:
        if wait_s := self.breaker.wait_s(time.monotonic()):
            raise Unavailable(f"Model {self.name!r} is failing or has asked for a pause; try again shortly", wait_s)

    def _record(self, is_trial: bool, outcome: Outcome | None, request_id: str) -> None:
        """With no outcome, the call showed nothing about the other server."""
        now, was_open = time.monotonic(), self.breaker.is_open
        says_nothing = outcome in (None, Outcome.REFUSED, Outcome.BLOCKED)
        is_healthy = None if says_nothing else outcome is Outcome.OK
        self.breaker.end(is_trial, is_healthy, now, at_once=outcome in (Outcome.BAD_KEY, Outcome.NO_CREDIT))
        if outcome:
            self._outcomes[outcome].inc()
        if outcome not in (None, Outcome.OK):
            log_event("upstream_failed", logging.WARNING, request_id=request_id, model=self.name, outcome=outcome)
        if self.breaker.is_open != was_open:
            log_event("breaker_opened" if self.breaker.is_open else "breaker_closed", logging.WARNING, model=self.name)
