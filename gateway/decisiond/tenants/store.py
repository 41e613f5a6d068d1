"""Keeps rate limits and spend, and decides what happens while the place that they are kept in is down."""

import logging
import os
import sqlite3
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from limits import RateLimitItem, RateLimitItemPerMinute
from limits.aio.storage import MemoryStorage, RedisStorage
from limits.aio.strategies import SlidingWindowCounterRateLimiter

from decisiond import metrics
from decisiond.breaker import Breaker
from decisiond.config.schema import StoreConfig
from decisiond.errors import Unavailable
from decisiond.logs import log_event
from decisiond.tenants.ledgers import FileLedger, Ledger, RedisLedger

Result = TypeVar("Result")

_TIMEOUT_S = 1.0
_CONNECTIONS = 64


class Store:
    def __init__(self, config: StoreConfig, password: str | None) -> None:
        self._config = config
        self._breaker = Breaker()
        self._own_limiter = SlidingWindowCounterRateLimiter(MemoryStorage())
        self._shared_limiter: SlidingWindowCounterRateLimiter | None = None
        self._ledger: Ledger | None = None
        self.spent_usd: dict[tuple[str, str], float] = {}
        """By tenant and period, as last seen."""
        self._failures: tuple[type[Exception], ...] = (sqlite3.Error, OSError)
        if config.url:
            # It takes 11 MB, which a gateway on its own need not pay.
            import redis.asyncio

            self._failures += (redis.RedisError,)
            options = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S, "timeout": _TIMEOUT_S}
            pool = redis.asyncio.BlockingConnectionPool.from_url(
                config.url, password=password, max_connections=_CONNECTIONS, **options
            )
            self._ledger = RedisLedger(redis.asyncio.Redis.from_pool(pool))
            storage = RedisStorage(
                f"async+{config.url}",
                implementation="redispy",
                key_prefix="decisiond:rate",
                connection_pool=cast(Any, pool),
            )
            self._shared_limiter = SlidingWindowCounterRateLimiter(storage)

    def open_ledger(self) -> Ledger:
        """No file is made until some tenant has a budget."""
        if self._ledger is None:
            state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
            self._ledger = FileLedger(Path(self._config.file or state_home / "decisiond" / "spend.sqlite3"))
        return self._ledger

    async def close(self) -> None:
        if self._ledger:
            await self._ledger.close()

    async def add_spend(self, tenant: str, period: str, nano_usd: int, limit: int | None) -> bool:
        """Raises Unavailable if it cannot be recorded, so that spend never goes unchecked."""
        was_added, total = await self._guarded(lambda: self.open_ledger().add(tenant, period, nano_usd, limit))
        self.spent_usd[tenant, period] = total / 1e9
        return was_added

    async def take(self, tenant: str, what: str, amount: int, per_minute: int) -> bool:
        """While a shared store is down, each gateway applies the limit by itself."""
        limit: RateLimitItem = RateLimitItemPerMinute(per_minute)
        # Otherwise a request larger than the limit could never pass.
        cost = min(amount, per_minute)
        if shared := self._shared_limiter:
            try:
                return await self._guarded(lambda: shared.hit(limit, what, tenant, cost=cost))
            except Unavailable:
                pass
        return await self._own_limiter.hit(limit, what, tenant, cost=cost)

    async def _guarded(self, call: Callable[[], Awaitable[Result]]) -> Result:
        message = "The budget cannot be checked, because its store is down; try again shortly"
        if wait_s := self._breaker.wait_s(time.monotonic()):
            raise Unavailable(message, wait_s)
        is_trial, is_healthy = self._breaker.begin(), None
        try:
            result = await call()
            is_healthy = True
            return result
        except self._failures as error:
            is_healthy = False
            metrics.STORE_ERRORS.inc()
            log_event("store_failed", logging.ERROR, cause=type(error).__name__)
            raise Unavailable(message, 1) from None
        finally:
            self._breaker.end(is_trial, is_healthy, time.monotonic())
