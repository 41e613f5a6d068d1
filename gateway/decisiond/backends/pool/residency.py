"""Carries out `eviction`'s moves: the one place where models are loaded and unloaded."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from decisiond.backends.pool.eviction import next_moves
from decisiond.backends.pool.local import LocalModel
from decisiond.errors import StartupError
from decisiond.limits import MIB

_TICK_S = 0.1


class Residency:
    def __init__(self) -> None:
        self.models: set[LocalModel] = set()
        self.budget: Mapping[str, int] = {}
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()

    def bytes_in_use(self) -> Counter[str]:
        now = time.monotonic()
        tenancies = (model.tenancy(now) for model in self.models)
        return sum((Counter(each.bytes_by_device) for each in tenancies if each.is_resident), Counter())

    async def run(self) -> None:
        while True:
            self._changed.clear()
            self._reconcile()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._changed.wait()

    async def remove(self, models: Iterable[LocalModel]) -> None:
        leaving = list(models)
        await asyncio.gather(*(model.close() for model in leaving))
        self.models.difference_update(leaving)

    def _reconcile(self) -> None:
        now = time.monotonic()
        moves = next_moves([model.tenancy(now) for model in self.models], self.budget, now)
        for model in self.models:
            if model in moves.unload:
                model.unload(moves.unload[model])
            elif model in moves.load:
                model.load()
            model.pause(model in moves.pause)


def check_budget(models: Iterable[LocalModel], budget: Mapping[str, int]) -> None:
    """Every model must fit beside those that are always loaded."""
    models = sorted(models, key=lambda model: model.config.load != "at_start")
    pinned = Counter[str]()
    for model in models:
        needed = pinned + model.least_bytes_by_device
        for device in needed.keys() & budget.keys():
            if needed[device] > budget[device]:
                raise StartupError(
                    f"model {model.name!r} needs at least {needed[device] // MIB} MiB on {device}, with the models "
                    f"that are always loaded, and `memory_budget` is {budget[device] // MIB} MiB; "
                    "raise it, or load others on demand"
                )
        if model.config.load == "at_start":
            pinned = needed
