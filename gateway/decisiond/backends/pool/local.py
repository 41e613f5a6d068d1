"""A local model as a backend: its pool, and whether that is in memory."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date

from decisiond import metrics
from decisiond.backends.base import Listing, Terms
from decisiond.backends.pool.eviction import Tenancy
from decisiond.backends.pool.fingerprint import sample_digest
from decisiond.backends.pool.lifecycle import restart_delay_s
from decisiond.backends.pool.pool import Pool
from decisiond.backends.pool.room import WORKER_BASE_BYTES, estimate_worker_bytes
from decisiond.backends.pool.supervisor import Launch
from decisiond.config.schema import ModelConfig
from decisiond.decisions import Decision, DecisionRequest
from decisiond.errors import StartupError
from decisiond.logs import log_event
from decisiond.sources import ModelFiles, ModelSize

_MOST_BYTES_PER_TOKEN = 8


class LocalModel:
    is_local = True
    is_remote = False
    fall_back_after_s = math.inf

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        files: ModelFiles,
        size: ModelSize,
        launches: Sequence[Launch],
        on_demand: Callable[[], None],
    ) -> None:
        self.name, self.config = name, config
        self.pool = Pool(name, config, launches, files.stamp)
        self._instance = secrets.token_hex(8)
        self.must_prove_itself = config.load == "at_start"
        """It is loaded with no request for it, and `proven` says how that went."""
        self.proven: asyncio.Future[StartupError | None] = asyncio.get_running_loop().create_future()
        self._size = size
        self._file_date = date.fromtimestamp(files.model.stat().st_mtime)
        self._files = files
        self._fingerprints = {self.pool.files_stamp: sample_digest(files)}
        self._launches = launches
        self._on_demand = on_demand
        self._life: asyncio.Task[None] | None = None
        self._is_leaving = self._is_closed = False
        self._wanted_since: float | None = None
        self._ready_since: float | None = None
        self._last_used = self._load_s = self._not_before = 0.0
        self._failed_loads = 0

    @property
    def is_loaded(self) -> bool:
        return self._ready_since is not None and not self._is_leaving

    @property
    def is_usable(self) -> bool:
        if self.is_loaded or self.config.load == "at_start":
            return self.pool.is_usable
        return not self._is_closed and time.monotonic() >= self._not_before

    @property
    def is_down(self) -> bool:
        """A pool's breaker: it is open while no worker has passed its probe."""
        return self.is_loaded and not self.pool.has_ready_worker

    @property
    def is_busy(self) -> bool:
        return len(self.pool.queue) > 0

    @property
    def has_independent_questions(self) -> bool:
        return self.pool.info is not None and not self.pool.info.joint_questions

    @property
    def least_bytes_by_device(self) -> Counter[str]:
        return self._by_device(lambda _: self.config.memory or self._size.file_bytes + WORKER_BASE_BYTES)

    @property
    def weights_id(self) -> str:
        return f"{self._instance}{self.pool.files_stamp}"

    @property
    def fingerprint(self) -> str:
        """Unlike `weights_id`, it is the same after a restart and on another replica."""
        if (stamp := self.pool.files_stamp) not in self._fingerprints:
            self._fingerprints = {stamp: sample_digest(self._files)}
        # llama.cpp and the default add nothing, so that a batch job that 0.1.0 started can be resumed.
        is_torch = self.config.requested_runtime == "torch"
        return self._fingerprints[stamp] + (f" torch {self.config.precision}" if is_torch else "")

    def might_take(self, request: DecisionRequest) -> bool:
        if request.refusal_by_own_model(self.name):
            return False
        if (info := self.pool.info) is None:
            return True
        may_fit = request.truncate or self.config.truncate or len(request.state) < _MOST_BYTES_PER_TOKEN * info.context
        return may_fit and all(item.kind in info.media for item in request.all_media)

    def listing(self) -> Listing:
        info = self.pool.info
        described = (
            ". ".join(filter(None, [info.name, f"{info.description} ({info.family})"])) if info else "Not loaded yet"
        )
        release_date = self.config.release_date or self._file_date
        return Listing(self.config.description or described, release_date, info.media if info else None, info)

    async def decide(self, request: DecisionRequest, terms: Terms) -> Decision:
        if refusal := request.refusal_by_own_model(self.name):
            raise refusal
        if not self.is_usable or (terms.has_alternative and self.is_down):
            raise self.pool.unavailable()
        if not self.is_loaded:
            self._on_demand()
        try:
            async with asyncio.timeout(terms.seconds):
                return await self.pool.decide(request, terms)
        finally:
            self._last_used = time.monotonic()

    def tenancy(self, now: float) -> Tenancy:
        is_on_trial = self.must_prove_itself and not self.proven.done() and not self._is_closed
        is_wanted = is_on_trial or not self.pool.queue.is_empty
        self._wanted_since = (self._wanted_since or now) if is_wanted else None
        return Tenancy(
            model=self,
            bytes_by_device=self._by_device(self._worker_bytes),
            is_pinned=self._stays(),
            is_resident=self._life is not None,
            is_leaving=self._is_leaving,
            wanted_since=self._wanted_since,
            has_running_work=self.pool.has_running_work,
            last_used=self._last_used,
            ready_since=self._ready_since,
            load_s=self._load_s,
            idle_unload_s=self.config.idle_unload_s,
        )

    def load(self) -> None:
        self.pool.metrics.loads.inc()
        self._life = asyncio.create_task(self._live())
        self._life.add_done_callback(self._left)

    def unload(self, reason: str) -> None:
        if self._life and not self._is_leaving:
            self._is_leaving = True
            self.pool.pause(True)
            self._life.cancel()
            metrics.MODEL_UNLOADS.labels(self.name, reason).inc()
            log_event("model_unloaded", model=self.name, reason=reason)

    def pause(self, is_paused: bool) -> None:
        self.pool.pause(is_paused or self._is_leaving)

    async def close(self) -> None:
        self._is_closed = True
        self.unload("removed")
        self.pool.refuse_waiting()
        if self._life:
            await asyncio.wait([self._life])

    def _stays(self) -> bool:
        has_failed = self.proven.done() and self.proven.result() is not None
        return self.config.load == "at_start" and not has_failed and not self._is_closed

    async def _live(self) -> None:
        readiness = asyncio.create_task(self._become_ready())
        try:
            await self.pool.run()
        except StartupError as error:
            self._fail(error)
        finally:
            readiness.cancel()

    async def _become_ready(self) -> None:
        started = time.monotonic()
        for supervisor in self.pool.supervisors:
            await supervisor.has_been_ready.wait()
        self._ready_since = self._last_used = time.monotonic()
        self._load_s, self._failed_loads = self._ready_since - started, 0
        if not self.proven.done():
            self.proven.set_result(None)

    def _fail(self, error: StartupError) -> None:
        self._failed_loads += 1
        self._not_before = time.monotonic() + restart_delay_s(self._failed_loads + 3)
        log_event("model_load_failed", logging.ERROR, model=self.name, reason=str(error))
        self.pool.refuse_waiting()
        if not self.proven.done():
            self.proven.set_result(error)

    def _left(self, _: asyncio.Task[None]) -> None:
        # It goes behind the models that were waiting for its place.
        self._life = self._ready_since = self._wanted_since = None
        self._is_leaving = False
        self._on_demand()

    def _worker_bytes(self, launch: Launch) -> int:
        if self.config.memory:
            return self.config.memory
        if self.pool.info and not launch.load.gpu:
            return max(supervisor.peak_resident_bytes for supervisor in self.pool.supervisors)
        load_result = self.pool.supervisors[launch.worker].last_load_result
        if load_result and load_result.gpu_memory_bytes:
            return load_result.gpu_memory_bytes
        return estimate_worker_bytes(
            self.config,
            self._size,
            is_on_gpu=launch.load.gpu,
            allows_16_bit_weights=launch.load.allows_16_bit_weights,
            runtime=load_result.runtime.name if load_result else None,
        )

    def _by_device(self, size: Callable[[Launch], int]) -> Counter[str]:
        sizes = Counter[str]()
        for launch in self._launches:
            sizes[launch.device] += size(launch)
        return sizes
