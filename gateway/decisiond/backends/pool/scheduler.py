"""The books of a pool: what waits, what each worker has, and what to send next. No I/O."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count, islice

from decisiond.backends.pool.affinity import WarmBlocks
from decisiond.backends.pool.placement import Candidate, choose_worker, split
from decisiond.backends.pool.probe import PROBE_TENANT
from decisiond.backends.pool.queue import WorkQueue
from decisiond.backends.pool.tickets import BLOCK_TOKENS, Lane, Part, Ticket

# One batch to run and one to prepare meanwhile. More would only bind work to a worker early.
_BATCHES_AHEAD = 2
_QUEUE_LOOKAHEAD = 64
_RECENT_WORK_DECAY = 0.98


@dataclass(eq=False, slots=True)
class _Book:
    batch_tokens: int
    warm: WarmBlocks
    is_ready: bool = False
    jobs: dict[int, Part] = field(default_factory=dict)
    recent_work: float = 0.0
    backlog: int = 0
    bulk_backlog: int = 0
    held: Counter[Lane] = field(default_factory=Counter)

    def count(self, part: Part, sign: int) -> None:
        self.backlog += sign * part.tokens_left
        self.bulk_backlog += sign * part.tokens_left * part.ticket.terms.is_bulk
        # A large request counts as one batch, since it may yet be refused and leave the worker with nothing.
        self.held[part.ticket.lane] += sign * min(part.tokens_left, self.batch_tokens)

    @property
    def yielding_backlog(self) -> int:
        """The bulk work that an interactive request would not wait for, which is all but the running batch."""
        return max(self.bulk_backlog - self.batch_tokens, 0)

    def has_room(self, lane: Lane) -> bool:
        """Each lane has room of its own, so that the worker, which shares its batches fairly, has work from all."""
        return self.held[lane] < _BATCHES_AHEAD * self.batch_tokens

    @property
    def is_reserved(self) -> bool:
        return any(part.runs_alone for part in islice(self.jobs.values(), 1))


class Scheduler:
    def __init__(self, queue: WorkQueue) -> None:
        self.queue = queue
        self._books: dict[int, _Book] = {}
        self._job_ids = count(1)

    def add_worker(self, worker: int, batch_tokens: int, cache_tokens: int) -> None:
        self._books[worker] = _Book(batch_tokens, WarmBlocks(cache_tokens // BLOCK_TOKENS))

    def mark_ready(self, worker: int) -> None:
        self._books[worker].is_ready = True

    def remove_worker(self, worker: int) -> list[Part]:
        """The parts that it had, oldest first."""
        book = self._books.pop(worker, None)
        parts = list(book.jobs.values()) if book else []
        for part in parts:
            part.job = part.worker = None
        return parts

    @property
    def has_callers_jobs(self) -> bool:
        parts = (part for book in self._books.values() for part in book.jobs.values())
        return any(part.ticket.request.tenant != PROBE_TENANT for part in parts)

    def oldest_job(self, worker: int) -> int | None:
        return next(iter(self._books[worker].jobs), None) if worker in self._books else None

    def assign(self, part: Part, worker: int, cold_tokens: int = 0) -> Part:
        part.job, part.worker = next(self._job_ids), worker
        part.tokens_left = cold_tokens + sum(part.question_tokens)
        self._books[worker].jobs[part.job] = part
        self._books[worker].count(part, +1)
        return part

    def charge(self, worker: int, job: int, tokens: int) -> Part | None:
        part = self._books[worker].jobs.get(job)
        if part:
            self._books[worker].count(part, -1)
            part.tokens_left = max(part.tokens_left - tokens, 1)
            self._books[worker].count(part, +1)
        return part

    def finish(self, worker: int, job: int) -> Part | None:
        part = self._books[worker].jobs.pop(job, None)
        if part:
            self._books[worker].count(part, -1)
            part.job = part.worker = None
        return part

    def withdraw(self, ticket: Ticket) -> list[tuple[int, int]]:
        """Gives the worker and the job of each running part. Those stay on the books until their workers answer."""
        self.queue.release(ticket)
        running = [(part.worker, part.job) for part in ticket.parts if part.worker is not None and part.job is not None]
        ticket.parts = []
        return running

    def dispatch(self) -> list[Part]:
        """Assigns what workers have room for. A request that is better off waiting for a busy worker is passed over."""
        assigned: list[Part] = []
        if not self.queue:
            return assigned
        backlogs = {
            worker: book.backlog for worker, book in self._books.items() if book.is_ready and not book.is_reserved
        }
        for part in self.queue.retries()[: len(backlogs)]:
            # The worker takes nothing more, so it becomes idle if it is not yet.
            worker = min(backlogs, key=backlogs.__getitem__)
            if backlogs.pop(worker) == 0:
                self.queue.take(part)
                assigned.append(self.assign(part, worker, part.ticket.state_tokens))
        lanes = self.queue.waiting_lanes()
        if interactive := [lane for lane in lanes if not lane.is_bulk]:
            ahead = {worker: backlog - self._books[worker].yielding_backlog for worker, backlog in backlogs.items()}
            assigned += self._place_lanes(interactive, ahead)
        if bulk := [lane for lane in lanes if lane.is_bulk]:
            assigned += self._place_lanes(bulk, {worker: self._books[worker].backlog for worker in backlogs})
        return assigned

    def _place_lanes(self, lanes: Iterable[Lane], backlogs: dict[int, int]) -> list[Part]:
        def has_room(lane: Lane) -> bool:
            return any(self._books[worker].has_room(lane) for worker in backlogs)

        assigned: list[Part] = []
        for lane in filter(has_room, lanes):
            for part in self.queue.first_of(lane, _QUEUE_LOOKAHEAD):
                if not has_room(lane):
                    break
                assigned += self._place(part, backlogs)
        return assigned

    def _place(self, part: Part, backlogs: dict[int, int]) -> list[Part]:
        ticket = part.ticket
        candidates = [self._candidate(ticket, worker, backlog) for worker, backlog in backlogs.items()]
        chosen, wait = choose_worker(candidates)
        if not part.has_waited:
            part.has_waited = True
            self._record_wait(ticket, chosen, wait, candidates)
        if not self._books[chosen.worker].has_room(ticket.lane):
            backlogs[chosen.worker] += chosen.cold_tokens + sum(part.question_tokens)
            return []

        self.queue.take(part)
        may_split = ticket.may_split and not self.queue
        idle = [each for each in candidates if may_split and each is not chosen and each.backlog == 0]
        shares = split(ticket.question_tokens, chosen, idle) if idle else [(chosen, part.questions)]
        ticket.parts = [self.assign(Part(ticket, share), each.worker, each.cold_tokens) for each, share in shares]
        for book in self._books.values():
            book.recent_work *= _RECENT_WORK_DECAY
        for (each, _), piece in zip(shares, ticket.parts, strict=True):
            book = self._books[each.worker]
            book.warm.remember(ticket.blocks)
            book.recent_work += piece.tokens_left
            backlogs[each.worker] += piece.tokens_left
        return ticket.parts

    def _candidate(self, ticket: Ticket, worker: int, backlog: int) -> Candidate:
        book = self._books[worker]
        depth = book.warm.depth(ticket.blocks)
        waited = book.warm.waited_for(ticket.blocks[depth - 1]) if depth else 0.0
        return Candidate(worker, backlog, ticket.state_tokens - depth * BLOCK_TOKENS, waited, book.recent_work)

    def _record_wait(self, ticket: Ticket, chosen: Candidate, wait: float, candidates: list[Candidate]) -> None:
        warm = self._books[chosen.worker].warm
        depth = warm.depth(ticket.blocks)
        if depth and any(each.cold_tokens > chosen.cold_tokens for each in candidates):
            # New text behind a known start may be a new conversation, which will keep coming back to this worker.
            lead = (
                chosen.recent_work - min(each.recent_work for each in candidates) if depth < len(ticket.blocks) else 0
            )
            warm.add_wait(ticket.blocks[depth - 1], max(wait, lead))
