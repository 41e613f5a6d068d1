"""The batch loop: receives requests, submits batches to the runner, and sends the outcomes."""

import select
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from decisiond_worker.engine.admission import GenerationAdmission
from decisiond_worker.engine.scheduler import ScheduledBatch, Scheduler
from decisiond_worker.families.base import Family
from decisiond_worker.protocol.messages import AbortRequest, EngineRequest, FromWorker, RequestAborted, StepStats
from decisiond_worker.runners.base import ModelRunner, PendingOutput
from decisiond_worker.server.channel import Channel
from decisiond_worker.server.preprocessor import BackgroundPreprocessor, is_large_request
from decisiond_worker.server.request_state import Preprocessed, RequestState, preprocess_request

# The loop releases the GIL in every native call. At Python's default of 5 ms it would then wait that long for the
# preprocessing thread, hundreds of times in one batch.
_GIL_SWITCH_INTERVAL_S = 50e-6
# Receiving may take as long as the last batch did, and at least this long, before the next batch is scheduled.
_MIN_RECEIVE_BUDGET_S = 1e-3
# With fewer tokens queued, a second batch in flight would be too small to use the device well.
_MIN_QUEUED_BATCHES_TO_OVERLAP = 0.5


@dataclass(slots=True)
class _InFlightBatch:
    scheduled: ScheduledBatch
    pending_output: PendingOutput
    scheduled_at: float
    submitted_at: float
    aborted: list[RequestAborted] = field(default_factory=list)
    """Sent after the batch, since the gateway takes this reply to mean that the request can no longer cause a crash."""


class BatchLoop:
    def __init__(self, channel: Channel, family: Family, scheduler: Scheduler, runner: ModelRunner) -> None:
        self._channel, self._family, self._scheduler, self._runner = channel, family, scheduler, runner
        self._preprocessor = BackgroundPreprocessor(family)
        self._admission = GenerationAdmission(runner.limits)
        self._requests: dict[int, RequestState] = {}
        self._in_flight: deque[_InFlightBatch] = deque()
        self._last_finished_at = 0.0
        self._receive_budget_s = _MIN_RECEIVE_BUDGET_S
        self._poller = select.poll()
        for source in (channel, self._preprocessor):
            self._poller.register(source, select.POLLIN)

    def run(self, start_thread: Callable[[Callable[[], None]], None]) -> NoReturn:
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
        start_thread(self._preprocessor.run)
        while True:
            self._receive_inputs()
            if self._should_submit_batch():
                self._submit_batch()
            if (
                self._in_flight
                and not self._should_submit_batch()
                and self._in_flight[0].pending_output.wait_until_ready(self._has_input)
            ):
                self._finish_batch(self._in_flight.popleft())

    def _has_input(self) -> bool:
        return self._channel.has_buffered_data or bool(self._poller.poll(0))

    def _receive_inputs(self) -> None:
        """Handle the inputs that have arrived. Block for one if there is nothing else to do."""
        deadline = None
        while deadline is None or time.perf_counter() < deadline:
            if self._channel.has_buffered_data:
                descriptors = [self._channel.fileno()]
            else:
                is_idle = not (self._in_flight or self._scheduler.has_queued_sequences)
                descriptors = [descriptor for descriptor, _ in self._poller.poll(None if is_idle else 0)]
                if not descriptors:
                    return
            deadline = deadline or time.perf_counter() + self._receive_budget_s
            for descriptor in descriptors:
                if descriptor == self._channel.fileno():
                    self._receive_message()
                elif result := self._preprocessor.receive_result():
                    self._add_request(result)

    def _receive_message(self) -> None:
        match self._channel.receive_message():
            case EngineRequest() as request if is_large_request(request):
                self._preprocessor.submit_request(request)
            case EngineRequest() as request:
                self._add_request(preprocess_request(self._family, request))
            case AbortRequest(request_id):
                self._abort_request(request_id)

    def _add_request(self, request: Preprocessed) -> None:
        if not isinstance(request, RequestState):
            self._channel.send_messages(request)
            return
        self._requests[request.request_id] = request
        if request.max_generated_tokens:
            prompt_length = max(len(sequence.prompt.tokens) for sequence in request.sequences)
            num_slots = prompt_length + request.max_generated_tokens
            self._start_requests(self._admission.add_request(request.request_id, request.cache_namespace, num_slots))
        else:
            self._start_requests([request.request_id])

    def _start_requests(self, request_ids: list[int]) -> None:
        for request in map(self._requests.__getitem__, request_ids):
            request.num_cached_tokens = self._scheduler.count_cached_tokens(request.sequences[0])
            self._scheduler.add_sequences(request.sequences, request.priority)

    def _remove_request(self, request_id: int) -> None:
        del self._requests[request_id]
        self._start_requests(self._admission.remove_request(request_id))

    def _abort_request(self, request_id: int) -> None:
        if request := self._requests.get(request_id):
            self._scheduler.abort_request(request.cache_namespace, request_id)
            self._remove_request(request_id)
        elif not self._preprocessor.remove_request(request_id):
            # Its outcome has been sent.
            return
        if self._in_flight:
            self._in_flight[-1].aborted.append(RequestAborted(request_id))
        else:
            self._channel.send_messages(RequestAborted(request_id))

    def _should_submit_batch(self) -> bool:
        limits = self._runner.limits
        if not self._in_flight:
            return self._scheduler.has_queued_sequences
        return (
            len(self._in_flight) < limits.max_batches_in_flight
            and self._scheduler.num_queued_tokens >= _MIN_QUEUED_BATCHES_TO_OVERLAP * limits.max_num_batched_tokens
        )

    def _submit_batch(self) -> None:
        scheduled_at = time.perf_counter()
        scheduled = self._scheduler.schedule_batch()
        submitted_at = time.perf_counter()
        pending_output = self._runner.submit_batch(scheduled.batch)
        self._in_flight.append(_InFlightBatch(scheduled, pending_output, scheduled_at, submitted_at))

    def _finish_batch(self, in_flight: _InFlightBatch) -> None:
        output, scheduled = in_flight.pending_output.get_result(), in_flight.scheduled
        # Batches overlap, so each is timed from the end of the one before it at the earliest.
        previous_finished_at, self._last_finished_at = self._last_finished_at, time.perf_counter()
        stats = StepStats(
            tokens=output.num_tokens,
            charged=scheduled.charged_tokens,
            padding=scheduled.num_padding_tokens + output.num_padding_tokens,
            seconds=self._last_finished_at - max(in_flight.scheduled_at, previous_finished_at),
            media_encoded=output.num_encoded_media,
            model_seconds=self._last_finished_at - max(in_flight.submitted_at, previous_finished_at),
        )
        self._receive_budget_s = max(stats.seconds, _MIN_RECEIVE_BUDGET_S)
        messages: list[FromWorker] = [stats, *in_flight.aborted]
        for request_id in self._scheduler.process_output(scheduled, output):
            request = self._requests.get(request_id)
            if request is None or not request.is_round_finished:
                continue
            if outcome := request.advance_round():
                messages.append(outcome)
                self._remove_request(request_id)
            else:
                # Behind the queued sequences, so that a long generation delays nothing.
                self._scheduler.add_sequences(request.sequences, request.priority)
        self._channel.send_messages(*messages)
