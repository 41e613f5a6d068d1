"""The order of queued sequences: interactive work, then bulk work, then work of weight 0.

Within a priority class, cache namespaces share the worker by weight, measured in computed tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, islice
from operator import attrgetter

from decisiond_worker.protocol.messages import RequestPriority

_VIRTUAL_TIME = attrgetter("virtual_time")

# An idle namespace may run this far ahead, so that one short request is not interleaved with other batches.
_IDLE_CREDIT_TOKENS = 256
_MAX_IDLE_NAMESPACES = 4096
# The template prefix, the progress so far, the next chunk, and one spare.
_SEQUENCES_PER_FLOW = 4
# Bulk work gets a batch once interactive work has had this many, and this many times the last bulk batch's tokens.
_INTERACTIVE_TO_BULK_RATIO = 8


@dataclass(slots=True)
class _Entry[Item]:
    item: Item
    request_id: int
    num_tokens: int


@dataclass(slots=True)
class _Flow[Item]:
    """The queue of one namespace in one priority class."""

    weight: float
    virtual_time: float
    """Computed tokens divided by `weight`."""
    entries: list[_Entry[Item]] = field(default_factory=list)
    started_request_id: int | None = None
    start_number: int = 0
    """Orders the flows by when their current request started."""

    @property
    def is_started(self) -> bool:
        return self.entries[0].request_id == self.started_request_id


class _PriorityClass[Item]:
    def __init__(self, num_kv_slots: int, max_num_flows: int) -> None:
        self._num_kv_slots, self._max_num_flows = num_kv_slots, max_num_flows
        self.flows: dict[str, _Flow[Item]] = {}
        self.num_tokens = 0
        self._idle_virtual_times: dict[str, float] = {}
        self._virtual_time = 0.0
        self._start_numbers = count()

    @property
    def num_started_tokens(self) -> int:
        return sum(flow.entries[0].num_tokens for flow in self.flows.values() if flow.is_started)

    @property
    def num_next_tokens(self) -> int:
        return sum(flow.entries[0].num_tokens for flow in self._select_flows())

    def add(self, namespace: str, weight: float, entry: _Entry[Item]) -> None:
        flow = self.flows.get(namespace)
        if flow is None:
            min_time = self._virtual_time - _IDLE_CREDIT_TOKENS / weight
            virtual_time = max(self._idle_virtual_times.pop(namespace, min_time), min_time)
            flow = self.flows[namespace] = _Flow(weight, virtual_time)
        flow.weight = weight
        flow.entries.append(entry)
        self.num_tokens += entry.num_tokens

    def charge(self, tokens_by_namespace: Mapping[str, int]) -> None:
        for namespace, token_count in tokens_by_namespace.items():
            flow = self.flows[namespace]
            if not flow.is_started:
                flow.started_request_id, flow.start_number = flow.entries[0].request_id, next(self._start_numbers)
            flow.virtual_time += token_count / flow.weight
        self._virtual_time = max(self._virtual_time, min(map(_VIRTUAL_TIME, self.flows.values())))

    def remove(self, namespace: str, should_remove: Callable[[Item], bool], max_index: int | None) -> None:
        flow, remaining = self.flows[namespace], []
        for entry in flow.entries[:max_index]:
            if should_remove(entry.item):
                self.num_tokens -= entry.num_tokens
            else:
                remaining.append(entry)
        flow.entries[:max_index] = remaining
        if not flow.entries:
            self._idle_virtual_times[namespace] = self.flows.pop(namespace).virtual_time
            if len(self._idle_virtual_times) > _MAX_IDLE_NAMESPACES:
                del self._idle_virtual_times[next(iter(self._idle_virtual_times))]

    def select_items(self, limit: int) -> list[Item]:
        """Return the items of each flow in order of arrival, beginning with the flow of least virtual time."""
        flows = self.flows.values() if len(self.flows) == 1 else sorted(self._select_flows(), key=_VIRTUAL_TIME)
        return [entry.item for entry in islice(chain.from_iterable(flow.entries for flow in flows), limit)]

    def _select_flows(self) -> list[_Flow[Item]]:
        """Return flows whose next prompts fit in the cache together. More would evict each other's progress."""
        selected, num_slots = list[_Flow[Item]](), 0
        # If two started requests no longer fit together, the earlier one runs to its end.
        flows = sorted(
            self.flows.values(), key=lambda flow: (0, flow.start_number) if flow.is_started else (1, flow.virtual_time)
        )
        for flow in flows[: self._max_num_flows]:
            if not selected or num_slots + flow.entries[0].num_tokens <= self._num_kv_slots:
                selected.append(flow)
                num_slots += flow.entries[0].num_tokens
        return selected


class WeightedFairQueue[Item]:
    """A batch holds one priority class, so that bulk work does not lengthen an interactive request's batch."""

    def __init__(self, num_kv_slots: int, max_num_seqs: int) -> None:
        self._num_kv_slots = num_kv_slots
        max_num_flows = max(max_num_seqs // _SEQUENCES_PER_FLOW, 1)
        self._classes = [_PriorityClass[Item](num_kv_slots, max_num_flows) for _ in range(3)]
        self._interactive, self._bulk, self._background = self._classes
        self._current = self._interactive
        self._last_bulk_batch_tokens = self._batches_since_bulk = self._tokens_since_bulk = 0

    def __bool__(self) -> bool:
        return bool(self._interactive.flows or self._bulk.flows or self._background.flows)

    @property
    def num_tokens(self) -> int:
        """The total length of the prompts in the highest priority class that has any."""
        return self._interactive.num_tokens or self._bulk.num_tokens or self._background.num_tokens

    def add(self, namespace: str, priority: RequestPriority, item: Item, request_id: int, num_tokens: int) -> None:
        entry = _Entry(item, request_id, num_tokens)
        if priority.weight:
            (self._bulk if priority.is_bulk else self._interactive).add(namespace, priority.weight, entry)
        else:
            self._background.add(namespace, 1, entry)

    def select_items(self, limit: int) -> list[Item]:
        """Begin a batch, and return the items that it may hold, in order."""
        if self._bulk.flows and (not self._interactive.flows or self._is_bulk_due()):
            self._current = self._bulk
            self._last_bulk_batch_tokens = self._batches_since_bulk = self._tokens_since_bulk = 0
        else:
            self._current = self._interactive if self._interactive.flows else self._background
            self._batches_since_bulk += bool(self._bulk.flows)
        return self._current.select_items(limit)

    def get_started_items(self) -> list[Item]:
        """Return the first item of each flow whose first request has been charged tokens."""
        flows = (flow for priority_class in self._classes for flow in priority_class.flows.values())
        return [flow.entries[0].item for flow in flows if flow.is_started]

    def charge(self, tokens_by_namespace: Mapping[str, int]) -> None:
        """Record the tokens of the batch that `select_items` began."""
        self._current.charge(tokens_by_namespace)
        if self._current is self._bulk:
            self._last_bulk_batch_tokens += sum(tokens_by_namespace.values())
        elif self._bulk.flows:
            self._tokens_since_bulk += sum(tokens_by_namespace.values())

    def remove(self, namespace: str, should_remove: Callable[[Item], bool], max_index: int | None = None) -> None:
        """Remove the matching items among the namespace's first `max_index`, or among all if that is None."""
        for priority_class in self._classes:
            if namespace in priority_class.flows:
                priority_class.remove(namespace, should_remove, max_index)

    def _is_bulk_due(self) -> bool:
        if (
            self._batches_since_bulk < _INTERACTIVE_TO_BULK_RATIO
            or self._tokens_since_bulk < _INTERACTIVE_TO_BULK_RATIO * self._last_bulk_batch_tokens
        ):
            return False
        # Otherwise each bulk batch could evict a long interactive prompt that is partly computed.
        num_started_tokens = self._interactive.num_started_tokens
        return not num_started_tokens or num_started_tokens + self._bulk.num_next_tokens <= self._num_kv_slots
