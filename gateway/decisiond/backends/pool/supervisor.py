"""Keeps one seat filled: starts its worker, probes it, watches it, and replaces it."""

import asyncio
import logging
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from decisiond import metrics
from decisiond.backends.pool.lifecycle import STABLE_AFTER_S, TICK_S, Loss, State, Watchdog, restart_delay_s
from decisiond.backends.pool.process import WorkerProcess, describe_exit
from decisiond.config.schema import ModelConfig
from decisiond.errors import StartupError
from decisiond.logs import log_event
from decisiond_worker.protocol.messages import (
    FromWorker,
    Heartbeat,
    LoadFailed,
    ModelLoaded,
    RequestOutcome,
    StepStats,
    ToWorker,
    WorkerConfig,
)


class Owner(Protocol):
    def on_loaded(self, worker: int, loaded: ModelLoaded) -> None: ...
    def on_ready(self, worker: int) -> None: ...
    def on_batch(self, worker: int, batch: StepStats) -> None: ...
    def on_outcome(self, worker: int, outcome: RequestOutcome) -> None: ...
    def on_lost(self, worker: int, loss: Loss) -> None: ...
    def oldest_job(self, worker: int) -> int | None: ...
    async def probe(self, worker: int) -> str | None: ...


@dataclass(frozen=True)
class Launch:
    model: str
    worker: int
    device: str
    load: WorkerConfig
    environment: Mapping[str, str]


class Supervisor:
    def __init__(self, launch: Launch, config: ModelConfig, owner: Owner) -> None:
        self._launch, self._config, self._owner = launch, config, owner
        self.device = launch.device
        self._worker = launch.worker
        self._process: WorkerProcess | None = None
        self._watchdog = Watchdog(config.stuck_after_s)
        self._loaded = asyncio.Event()
        self._probe_wanted = asyncio.Event()
        self._verdict: tuple[Loss, str] | None = None
        self._ready_since: float | None = None
        self._recent_losses = 0
        self.has_been_ready = asyncio.Event()
        self.cannot_start = False
        """Its latest attempt ended before it was ready."""
        for loss in Loss:
            metrics.WORKER_RESTARTS.labels(launch.model, loss)
        self.state = State.DOWN
        self.peak_resident_bytes = 0
        self.last_load_result: ModelLoaded | None = None

    @property
    def load_result(self) -> ModelLoaded | None:
        """What the running worker reported, or None while no worker has the model loaded."""
        return self.last_load_result if self.state in (State.PROBING, State.READY) else None

    def send(self, message: ToWorker) -> None:
        if self._process:
            self._process.send(message)

    def probe_now(self) -> None:
        self._probe_wanted.set()

    def excuse_losses(self) -> None:
        self._recent_losses = 0

    async def run(self) -> None:
        """Until cancelled. A worker that has never been ready is a fault of the set-up, and is not tried again."""
        try:
            await self._keep_filled()
        finally:
            self.has_been_ready.clear()
            self.cannot_start, self._recent_losses = False, 0

    async def _keep_filled(self) -> None:
        while True:
            loss, reason = await self._live()
            if not self.has_been_ready.is_set():
                raise StartupError(f"model {self._launch.model!r} cannot start on {self.device}: {reason}")
            was_stable = self._ready_since is not None and time.monotonic() - self._ready_since > STABLE_AFTER_S
            self._recent_losses = 1 if was_stable else self._recent_losses + 1
            self.cannot_start = self._ready_since is None
            metrics.WORKER_RESTARTS.labels(self._launch.model, loss).inc()
            self._owner.on_lost(self._worker, loss)
            delay_s = restart_delay_s(self._recent_losses)
            self._log("worker_lost", logging.ERROR, loss=loss, reason=reason, restart_in_s=delay_s)
            await asyncio.sleep(delay_s)

    async def _live(self) -> tuple[Loss, str]:
        self._watchdog, self._verdict, self._ready_since = Watchdog(self._config.stuck_after_s), None, None
        self._loaded.clear()
        try:
            process = self._process = await WorkerProcess.start(self._launch.environment, self._on_message)
        except (OSError, StartupError) as error:
            return Loss.LOAD_FAILED, f"its process could not be started: {error}"
        self.state = State.LOADING
        self._log("worker_started", pid=process.pid, device=self.device, threads=self._launch.load.threads)
        process.send(self._launch.load)
        duties = [asyncio.create_task(self._watch()), asyncio.create_task(self._probe())]
        try:
            await process.disconnected.wait()
        finally:
            for duty in duties:
                duty.cancel()
            self._process = None
            self.state = State.DOWN
            status = await process.end()
        loss = Loss.KILLED if status == -signal.SIGKILL else Loss.CRASHED
        return self._verdict or (loss, ": ".join(filter(None, [describe_exit(status), process.last_words])))

    async def _watch(self) -> None:
        while not (verdict := self._watchdog.tick(self.state, self._owner.oldest_job(self._worker))):
            await asyncio.sleep(TICK_S)
        self.dismiss(*verdict)

    async def _probe(self) -> None:
        await self._loaded.wait()
        while not (fault := await self._owner.probe(self._worker)):
            if self.state is not State.READY:
                self._become_ready()
            self._probe_wanted.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._probe_wanted.wait(), self._config.probe_interval_s)
        self.dismiss(Loss.PROBE_FAILED, f"its probe failed: {fault}")

    def _become_ready(self) -> None:
        self._ready_since, self.cannot_start = time.monotonic(), False
        self.state = State.READY
        self._log("worker_ready")
        self.has_been_ready.set()
        self._owner.on_ready(self._worker)

    def dismiss(self, loss: Loss, reason: str) -> None:
        self._verdict = self._verdict or (loss, reason)
        if self._process:
            self._process.disconnect()

    def _on_message(self, message: FromWorker) -> None:
        self._watchdog.heard()
        match message:
            case Heartbeat():
                self.peak_resident_bytes = max(self.peak_resident_bytes, message.peak_resident_bytes)
            case StepStats():
                self._watchdog.batch_ran()
                self._owner.on_batch(self._worker, message)
            case ModelLoaded():
                self.state, self.last_load_result = State.PROBING, message
                self._owner.on_loaded(self._worker, message)
                self._loaded.set()
            case LoadFailed():
                self.dismiss(Loss.LOAD_FAILED, message.reason)
            case _:
                self._owner.on_outcome(self._worker, message)

    def _log(self, event: str, level: int = logging.INFO, **fields: object) -> None:
        log_event(event, level, None, model=self._launch.model, worker=self._worker, **fields)
