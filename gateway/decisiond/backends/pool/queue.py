"""A pool's one queue, with lanes for each tenant. A request counts against the bounds until it is answered.

Bulk work is counted against the bounds apart, so it takes no room from interactive requests, nor they from it.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice

from decisiond.backends.pool.tickets import Lane, Part, Ticket
from decisiond.config.schema import QueueConfig


@dataclass(slots=True)
class _Holding:
    weight: float = 1.0
    tickets: set[Ticket] = field(default_factory=set)
    tokens: int = 0
    bytes: int = 0
    waiting: OrderedDict[Part, None] = field(default_factory=OrderedDict)

    def has_room(self, ticket: Ticket, bounds: QueueConfig, share: float = 1.0) -> bool:
        # One that is empty takes anything. Otherwise a request past the bounds would be told for ever to try again.
        return not self.tickets or (
            len(self.tickets) + 1 <= share * bounds.max_requests
            and self.tokens + ticket.tokens <= share * bounds.max_tokens
            and self.bytes + ticket.size <= share * bounds.max_bytes
        )

    def count(self, ticket: Ticket, sign: int) -> None:
        self.tickets ^= {ticket}
        self.tokens += sign * ticket.tokens
        self.bytes += sign * ticket.size


class WorkQueue:
    def __init__(self, bounds: QueueConfig) -> None:
        self._bounds = bounds
        self._all = _Holding()
        self._bulk, self._interactive = _Holding(), _Holding()
        self._by_lane: dict[Lane, _Holding] = {}
        self._retries: OrderedDict[Part, None] = OrderedDict()

    def __len__(self) -> int:
        """How many wait for a worker."""
        return len(self._all.waiting)

    @property
    def is_empty(self) -> bool:
        return not self._all.tickets

    @property
    def tokens(self) -> int:
        return self._all.tokens

    @property
    def bytes(self) -> int:
        return self._all.bytes

    @property
    def fill(self) -> float:
        """How near interactive requests are to the nearest bound, which is at 1."""
        held, bounds = self._interactive, self._bounds
        return max(
            len(held.tickets) / bounds.max_requests, held.tokens / bounds.max_tokens, held.bytes / bounds.max_bytes
        )

    def retries(self) -> list[Part]:
        return list(self._retries)

    def waiting_lanes(self) -> list[Lane]:
        return [lane for lane, held in self._by_lane.items() if held.waiting]

    def first_of(self, lane: Lane, count: int) -> list[Part]:
        return list(islice(self._by_lane[lane].waiting, count))

    def tokens_ahead(self, ticket: Ticket) -> float:
        """What the workers would run for other requests before this one is done, sharing by weight."""
        own = self._by_lane.get(ticket.lane, _Holding()).tokens
        per_weight = (own + ticket.tokens) / ticket.terms.weight
        is_bulk = ticket.lane.is_bulk
        others = (held for lane, held in self._by_lane.items() if lane.is_bulk == is_bulk and lane != ticket.lane)
        yielded_to = self._interactive.tokens if is_bulk else 0
        return own + yielded_to + sum(min(held.tokens, per_weight * held.weight) for held in others)

    def admit(self, ticket: Ticket, workers_lost: int = 0) -> bool:
        """A tenant's own share of the bounds is open to it, however much the others hold."""
        own = self._by_lane.get(ticket.lane) or _Holding()
        has_own_room = not ticket.terms.is_shadow and own.has_room(ticket, self._bounds, ticket.terms.queue_share)
        if not (has_own_room or self._kind(ticket).has_room(ticket, self._bounds)):
            return False
        self._by_lane[ticket.lane] = own
        own.weight = 0 if ticket.terms.is_shadow else ticket.terms.weight
        self._count(ticket, +1)
        ticket.parts = [part := Part(ticket, range(len(ticket.question_tokens)), workers_lost)]
        self._all.waiting[part] = self._lane(part)[part] = None
        return True

    def take(self, part: Part) -> None:
        del self._all.waiting[part], self._lane(part)[part]

    def put_first(self, part: Part) -> None:
        self._all.waiting[part] = self._lane(part)[part] = None
        self._lane(part).move_to_end(part, last=False)

    def release(self, ticket: Ticket) -> None:
        if ticket not in self._all.tickets:
            return
        for part in ticket.parts:
            if part in self._all.waiting:
                self.take(part)
        self._count(ticket, -1)
        if not self._by_lane[ticket.lane].tickets:
            del self._by_lane[ticket.lane]

    def _count(self, ticket: Ticket, sign: int) -> None:
        for holding in (self._by_lane[ticket.lane], self._kind(ticket), self._all):
            holding.count(ticket, sign)

    def _kind(self, ticket: Ticket) -> _Holding:
        return self._bulk if ticket.terms.is_bulk else self._interactive

    def _lane(self, part: Part) -> OrderedDict[Part, None]:
        return self._retries if part.runs_alone else self._by_lane[part.ticket.lane].waiting
