"""Which models should be in memory. A pure function of how things stand."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

# A model stays for a multiple of what it took to load, so that two which take turns spend most of the time answering.
_SHORTEST_STAY_S, _STAY_IN_LOADS = 0.5, 2
_SHORTEST_TURN_S, _TURN_IN_LOADS = 2.0, 4


@dataclass(frozen=True, eq=False)
class Tenancy:
    """One model. Times are on one monotonic clock."""

    model: Hashable
    bytes_by_device: Mapping[str, int]
    is_pinned: bool = False
    is_resident: bool = False
    is_leaving: bool = False
    wanted_since: float | None = None
    """Since when it has had requests without a break. None if it has none."""
    has_running_work: bool = False
    last_used: float = 0.0
    ready_since: float | None = None
    load_s: float = 0.0
    idle_unload_s: float = math.inf

    def may_yield(self, now: float) -> bool:
        if not self.is_resident or self.is_leaving or self.is_pinned or self.ready_since is None:
            return False
        least_s, loads = (
            (_SHORTEST_STAY_S, _STAY_IN_LOADS) if self.wanted_since is None else (_SHORTEST_TURN_S, _TURN_IN_LOADS)
        )
        return now - self.ready_since >= max(least_s, loads * self.load_s)


@dataclass
class Moves:
    load: list[Hashable] = field(default_factory=list)
    unload: dict[Hashable, str] = field(default_factory=dict)
    """With the reason."""
    pause: set[Hashable] = field(default_factory=set)
    """These must make way, once the work that their workers hold is done."""


def next_moves(models: Sequence[Tenancy], budget: Mapping[str, int], now: float) -> Moves:
    moves, used, leaving = Moves(), Counter[str](), Counter[str]()
    for each in models:
        is_idle = each.may_yield(now) and each.wanted_since is None and now - each.last_used >= each.idle_unload_s
        if is_idle:
            moves.unload[each.model] = "idle"
        used.update(each.bytes_by_device if each.is_resident else {})
        leaving.update(each.bytes_by_device if each.is_leaving or is_idle else {})

    def short_of(needed: Mapping[str, int], freed: Counter[str]) -> set[str]:
        return {
            device
            for device, size in needed.items()
            if device in budget and used[device] - freed[device] + size > budget[device]
        }

    def make_way(needed: Mapping[str, int], candidates: Sequence[Tenancy]) -> None:
        for each in candidates:
            is_free = each.model not in moves.unload and each.model not in moves.pause
            if is_free and short_of(needed, leaving) & each.bytes_by_device.keys():
                leaving.update(each.bytes_by_device)
                if each.has_running_work:
                    moves.pause.add(each.model)
                else:
                    moves.unload[each.model] = "evicted"

    yielding = sorted(
        (each for each in models if each.may_yield(now)),
        key=lambda each: (each.wanted_since is not None, each.last_used),
    )
    waiting = [each for each in models if not each.is_resident and (each.is_pinned or each.wanted_since is not None)]
    contested: set[str] = set()
    for each in sorted(waiting, key=lambda each: (not each.is_pinned, each.wanted_since or 0)):
        if contested & each.bytes_by_device.keys():
            continue
        short = short_of(each.bytes_by_device, Counter())
        movable = [other for other in models if other.is_resident and (other.is_leaving or not other.is_pinned)]
        could_be_freed = any(short & other.bytes_by_device.keys() for other in movable) or any(
            short & other.bytes_by_device.keys()
            for other in waiting
            if other.model in moves.load and not other.is_pinned
        )
        # With nothing left to evict, the estimate was too cautious or the configuration was checked with it.
        if could_be_freed:
            make_way(each.bytes_by_device, yielding)
            # Those that came later wait behind it, or a large model would never get its turn.
            contested |= short
        else:
            moves.load.append(each.model)
            used.update(each.bytes_by_device)
    # A model can turn out larger than its estimate.
    make_way(dict.fromkeys(budget, 0), [each for each in yielding if each.wanted_since is None])
    return moves
