"""Joins a local model's callers, the scheduler's books and the supervised workers."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from decisiond import metrics
from decisiond.backends.base import Terms
from decisiond.backends.pool.lifecycle import Loss, State, is_to_blame
from decisiond.backends.pool.probe import PROBE_TENANT, Probe
from decisiond.backends.pool.quarantine import Quarantine
from decisiond.backends.pool.queue import WorkQueue
from decisiond.backends.pool.runtime_status import build_runtime_status
from decisiond.backends.pool.scheduler import Scheduler
from decisiond.backends.pool.supervisor import Launch, Supervisor
from decisiond.backends.pool.tickets import Part, Ticket
from decisiond.config.schema import ModelConfig
from decisiond.decisions import Decision, DecisionRequest, Usage
from decisiond.errors import CannotTake, GatewayError, InvalidRequest, ModelFault, Overloaded, StartupError, Unavailable
from decisiond.logs import log_event
from decisiond_worker.protocol.messages import (
    AbortRequest,
    EngineOutput,
    EngineRequest,
    ModelLoaded,
    Precision,
    RequestAborted,
    RequestFailed,
    RequestOutcome,
    RequestPriority,
    RequestRejected,
    Runtime,
    StepStats,
)
from decisiond_worker.protocol.types import ModelInfo

# What requests are estimated by while they wait for a model's first load.
_UNKNOWN_MODEL = ModelInfo("", "", "", 32_768, 0, 0, shares_state=True, joint_questions=True)
_UNAVAILABLE_RETRY_S = 2.0
# Below the SDKs' patience, past which they give up or ignore the header.
_LONGEST_RETRY_S = 10.0
_SHARE_TO_DRAIN = 0.1
_RATE_DECAY = 0.9
# Short batches cost throughput, so bulk work runs in them only while interactive requests are to be expected.
_INTERACTIVE_MEMORY_S = 60.0


@dataclass(slots=True)
class _Caller:
    answered: asyncio.Future[None]
    dispatched_at: float | None = None


class Pool:
    def __init__(
        self, name: str, config: ModelConfig, launches: Sequence[Launch], stamp_files: Callable[[], object]
    ) -> None:
        self.name = name
        self.metrics = metrics.PoolMetrics(name)
        self.supervisors = [Supervisor(launch, config, self) for launch in launches]
        self.info: ModelInfo | None = None
        self.queue = WorkQueue(config.queue)
        self._config = config
        self.files_stamp = stamp_files()
        """Which version of the model's files its ready workers hold."""
        self._stamp_files = stamp_files
        self._stamps: dict[int, object] = {}
        self._logged_runtimes: set[tuple[Runtime, Precision | None]] = set()
        self._is_paused = False
        self._last_interactive_at = -math.inf
        self._scheduler = Scheduler(self.queue)
        self._callers: dict[Ticket, _Caller] = {}
        self._quarantine = Quarantine()
        self._probe = Probe(config.known_answers)
        self._recent_tokens = self._recent_seconds = 0.0
        self._worker_tokens = [metrics.WORKER_TOKENS.labels(name, launch.worker) for launch in launches]
        self._busy_seconds = [metrics.WORKER_BUSY_SECONDS.labels(name, launch.worker) for launch in launches]
        self._model_seconds = [metrics.WORKER_MODEL_SECONDS.labels(name, launch.worker) for launch in launches]

    @property
    def has_ready_worker(self) -> bool:
        return any(each.state is State.READY for each in self.supervisors)

    @property
    def is_usable(self) -> bool:
        """A worker is ready, or is being replaced with no sign yet that this will fail."""
        return any(
            each.state is State.READY or (each.has_been_ready.is_set() and not each.cannot_start)
            for each in self.supervisors
        )

    @property
    def has_running_work(self) -> bool:
        return self._scheduler.has_callers_jobs

    async def run(self) -> None:
        """Keeps its workers until it is cancelled. Raises StartupError if one of them never becomes ready."""
        try:
            async with asyncio.TaskGroup() as group:
                for supervisor in self.supervisors:
                    group.create_task(supervisor.run())
        except* StartupError as errors:
            raise errors.exceptions[0] from None
        finally:
            for worker in range(len(self.supervisors)):
                for part in reversed(self._scheduler.remove_worker(worker)):
                    if part.ticket in self._callers and part.ticket.request.tenant != PROBE_TENANT:
                        self.queue.put_first(part)

    def pause(self, is_paused: bool) -> None:
        """While it is paused, requests are admitted but not sent to a worker."""
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._dispatch()

    def refuse_waiting(self, which: Callable[[Terms], bool] = lambda _: True) -> None:
        for ticket in [ticket for ticket in self._callers if ticket.request.tenant != PROBE_TENANT]:
            if which(ticket.terms):
                self._settle(ticket, self.unavailable())

    def unavailable(self) -> Unavailable:
        return Unavailable(f"Model {self.name!r} has no ready worker; try again shortly", _UNAVAILABLE_RETRY_S)

    async def decide(self, request: DecisionRequest, terms: Terms) -> Decision:
        workers_lost = self._quarantine.workers_lost(request)
        ticket = Ticket.estimate(request, terms, self.info or _UNKNOWN_MODEL)
        if terms.has_alternative and self.queue.tokens_ahead(ticket) * self._token_s > terms.seconds:
            raise Overloaded(
                f"Model {self.name!r} is too busy to answer in time; try again shortly", self._retry_after_s
            )
        if not self.queue.admit(ticket, workers_lost):
            raise Overloaded(f"The queue of model {self.name!r} is full; try again shortly", self._retry_after_s)
        admitted_at = time.perf_counter()
        if not (terms.is_bulk or terms.is_shadow):
            self._last_interactive_at = admitted_at
        caller = self._callers[ticket] = _Caller(asyncio.get_running_loop().create_future())
        try:
            self._dispatch()
            await caller.answered
        except BaseException:
            self._forget(ticket)
            self.metrics.abandoned_tokens.inc(ticket.computed_tokens)
            self._dispatch()
            raise
        dispatched_at = caller.dispatched_at or admitted_at
        self.metrics.queue_seconds.observe(dispatched_at - admitted_at)
        self.metrics.worker_seconds.observe(time.perf_counter() - dispatched_at)
        (self.metrics.shadow_tokens if terms.is_shadow else self.metrics.computed_tokens).inc(ticket.computed_tokens)
        answers = [ticket.answers[index] for index in range(len(request.questions))]
        return Decision(self.name, answers, Usage.of(answers, ticket.computed_tokens))

    async def probe(self, worker: int) -> str | None:
        results = []
        for request in self._probe.requests(self.info.required_images if self.info else 0):
            ticket = Ticket(request, Terms(), 0, 0, question_tokens=(1,), blocks=[], may_split=False)
            ticket.parts = [self._scheduler.assign(Part(ticket, range(1)), worker)]
            caller = self._callers[ticket] = _Caller(asyncio.get_running_loop().create_future())
            try:
                self._send(ticket.parts[0])
                await caller.answered
            except GatewayError as error:
                return str(error)
            finally:
                self._forget(ticket)
            results.append(ticket.answers[0].probabilities)
        return self._probe.fault(results)

    def oldest_job(self, worker: int) -> int | None:
        return self._scheduler.oldest_job(worker)

    def on_loaded(self, worker: int, loaded: ModelLoaded) -> None:
        info = loaded.model
        if info != self.info:
            self._logged_runtimes.clear()
        # The workers of one model can select different runners, for example on a GPU and on the CPU.
        if (runtime := (loaded.runtime.name, loaded.runtime.precision)) not in self._logged_runtimes:
            self._logged_runtimes.add(runtime)
            fields = {"family": info.family, "context": info.context, "widened": loaded.is_converted_to_bf16}
            fields |= build_runtime_status(loaded)
            log_event("model_loaded", logging.INFO, None, model=self.name, **fields, kind=info.description)
        self.info = info
        self._stamps[worker] = self._stamp_files()
        self._scheduler.add_worker(worker, loaded.batch_tokens, loaded.cache_tokens)
        self._worker_tokens[worker].inc(loaded.calibration_tokens)
        self.metrics.probe_tokens.inc(loaded.calibration_tokens)

    def on_ready(self, worker: int) -> None:
        self._scheduler.mark_ready(worker)
        # A worker that restarts reads whatever the files hold by then, and one model must not have two sets of weights.
        self.files_stamp = self._stamps[worker]
        for other, supervisor in enumerate(self.supervisors):
            if supervisor.state is State.READY and self._stamps[other] != self.files_stamp:
                supervisor.dismiss(Loss.OUTDATED, "the model's files have changed")
        self._dispatch()

    def on_batch(self, worker: int, batch: StepStats) -> None:
        self._worker_tokens[worker].inc(batch.tokens)
        self._busy_seconds[worker].inc(batch.seconds)
        self._model_seconds[worker].inc(batch.model_seconds)
        self.metrics.batch_tokens.observe(batch.tokens)
        if batch.media_encoded:
            self.metrics.media_encoded.inc(batch.media_encoded)
        if batch.padding:
            self.metrics.padding_tokens.inc(batch.padding)
        self._recent_tokens = self._recent_tokens * _RATE_DECAY + batch.tokens
        self._recent_seconds = self._recent_seconds * _RATE_DECAY + batch.seconds
        for job, tokens in batch.charged.items():
            part = self._scheduler.charge(worker, job, tokens)
            if part is None or part.ticket not in self._callers:
                self.metrics.abandoned_tokens.inc(tokens)
            elif part.ticket.request.tenant == PROBE_TENANT:
                self.metrics.probe_tokens.inc(tokens)
            else:
                part.ticket.computed_tokens += tokens
                metrics.series(metrics.TENANT_TOKENS, part.ticket.request.tenant, self.name).inc(tokens)
        self._dispatch()

    def on_outcome(self, worker: int, outcome: RequestOutcome) -> None:
        part = self._scheduler.finish(worker, outcome.request_id)
        if part and part.runs_alone and not isinstance(outcome, RequestAborted):
            self._quarantine.acquit(part.ticket.request)
        if part and part.ticket in self._callers:
            if isinstance(outcome, EngineOutput):
                self._accept(part, outcome)
            elif isinstance(outcome, RequestRejected):
                # No other model could read a damaged file either.
                refusal = InvalidRequest if outcome.code == "media_invalid" else CannotTake
                self._settle(part.ticket, refusal.at(outcome.location, outcome.reason, outcome.code))
            elif isinstance(outcome, RequestFailed):
                fields = {"request_id": part.ticket.request.id, "model": self.name, "reason": outcome.reason}
                log_event("model_error", logging.ERROR, None, **fields)
                self.supervisors[worker].probe_now()
                self._settle(part.ticket, ModelFault(f"Model {self.name!r} could not answer: {outcome.reason}"))
        self._dispatch()

    def on_lost(self, worker: int, loss: Loss) -> None:
        for part in reversed(self._scheduler.remove_worker(worker)):
            if part.ticket.request.tenant != PROBE_TENANT:
                self._retry_or_blame(part, loss)
        if not self.has_ready_worker:
            self.refuse_waiting(lambda terms: terms.has_alternative or not self.is_usable)
        self._dispatch()

    def _retry_or_blame(self, part: Part, loss: Loss) -> None:
        request, is_awaited = part.ticket.request, part.ticket in self._callers
        part.workers_lost += 1
        if is_to_blame(part.workers_lost, loss):
            log_event("request_quarantined", logging.ERROR, request_id=request.id, model=self.name)
            refusal = self._quarantine.convict(request)
            if is_awaited:
                self._settle(part.ticket, refusal)
            # Otherwise a few such requests would push every restart to the longest delay.
            for supervisor in self.supervisors:
                supervisor.excuse_losses()
            return
        self._quarantine.suspect(request, part.workers_lost)
        if is_awaited:
            log_event("request_retried", logging.WARNING, request_id=request.id, model=self.name)
            self.metrics.retries.inc()
            self.queue.put_first(part)

    def _accept(self, part: Part, decided: EngineOutput) -> None:
        ticket = part.ticket
        ticket.answers.update(zip(part.questions, decided.answers, strict=True))
        if ticket.request.tenant != PROBE_TENANT:
            (self.metrics.prefix_hits if decided.num_cached_tokens else self.metrics.prefix_misses).inc()
            self.metrics.prefix_hit_tokens.inc(decided.num_cached_tokens)
        if ticket.is_answered:
            self._settle(ticket)

    def _settle(self, ticket: Ticket, error: GatewayError | None = None) -> None:
        answered = self._callers[ticket].answered
        self._forget(ticket)
        if answered.cancelled():
            return
        if error:
            answered.set_exception(error)
        else:
            answered.set_result(None)

    def _forget(self, ticket: Ticket) -> None:
        self._callers.pop(ticket, None)
        for worker, job in self._scheduler.withdraw(ticket):
            self.supervisors[worker].send(AbortRequest(job))

    def _dispatch(self) -> None:
        for part in () if self._is_paused else self._scheduler.dispatch():
            self._send(part)

    def _send(self, part: Part) -> None:
        assert part.job is not None and part.worker is not None
        caller, request = self._callers[part.ticket], part.ticket.request
        caller.dispatched_at = caller.dispatched_at or time.perf_counter()
        asked = slice(part.questions.start, part.questions.stop)
        ids, questions, terms = request.question_ids[asked], request.questions[asked], part.ticket.terms
        # A known answer that had to be cut would prove nothing.
        truncate = request.truncate or (self._config.truncate and request.tenant != PROBE_TENANT)
        is_in_the_way = terms.is_bulk and time.perf_counter() - self._last_interactive_at < _INTERACTIVE_MEMORY_S
        is_contended = terms.is_contended or terms.is_shadow or is_in_the_way
        share = RequestPriority(0 if terms.is_shadow else terms.weight, is_contended, terms.is_bulk)
        message = EngineRequest(
            part.job, part.ticket.scope, request.state, ids, questions, truncate, request.media, share
        )
        self.supervisors[part.worker].send(message)

    @property
    def _token_s(self) -> float:
        return self._recent_seconds / max(self._recent_tokens, 1) / len(self.supervisors)

    @property
    def _retry_after_s(self) -> float:
        return min(self.queue.tokens * _SHARE_TO_DRAIN * self._token_s, _LONGEST_RETRY_S)
