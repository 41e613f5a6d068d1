"""A tenant's budget: money is set aside before a hosted call, and settled after it."""

import asyncio
import math
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from decisiond.config.schema import Budget
from decisiond.errors import BudgetSpent, Unavailable
from decisiond.tenants.store import Store

_PERIOD_FORMATS = {"day": "%Y-%m-%d", "month": "%Y-%m", "ever": "ever"}
_bookkeeping: set[asyncio.Task[Any]] = set()


def _nano(usd: float) -> int:
    return math.ceil(round(usd * 1e9, 3))


@dataclass(frozen=True, slots=True)
class _Reservation:
    store: Store
    tenant: str
    period: str
    nano_usd: int

    async def settle(self, usd: float) -> None:
        if change := _nano(usd) - self.nano_usd:
            await asyncio.shield(_in_background(self._add(change)))

    async def _add(self, nano_usd: int) -> None:
        # If the store is down the larger, reserved amount stands.
        with suppress(Unavailable):
            await self.store.add_spend(self.tenant, self.period, nano_usd, None)


@dataclass(frozen=True, slots=True)
class BudgetPurse:
    store: Store
    tenant: str
    budget: Budget

    async def reserve(self, usd: float) -> _Reservation:
        period = current_period(self.budget)
        reservation = _Reservation(self.store, self.tenant, period, _nano(usd))
        if not usd:
            return reservation
        adding = _in_background(self.store.add_spend(self.tenant, period, _nano(usd), _nano(self.budget.usd)))
        try:
            is_covered = await asyncio.shield(adding)
        except asyncio.CancelledError:
            _in_background(_give_back(adding, reservation))
            raise
        if not is_covered:
            raise BudgetSpent(f"What is left of the budget of {self.budget.usd:g} USD does not cover this hosted call")
        return reservation


def current_period(budget: Budget) -> str:
    return datetime.now(UTC).strftime(_PERIOD_FORMATS[budget.per])


async def _give_back(adding: Awaitable[bool], reservation: _Reservation) -> None:
    with suppress(Unavailable):
        if await adding:
            await reservation.settle(0)


def _in_background[Result](work: Coroutine[None, None, Result]) -> asyncio.Task[Result]:
    """The books must be finished although the caller may leave."""
    task = asyncio.create_task(work)
    _bookkeeping.add(task)
    task.add_done_callback(_bookkeeping.discard)
    return task
