"""The rules of a worker's life: its states, when it counts as hung, how soon it restarts, and who is to blame."""

from dataclasses import dataclass
from enum import StrEnum

TICK_S = 0.5
_FROZEN_AFTER_S = 5.0
# Loading CUDA can keep the heartbeat's thread waiting.
_FROZEN_WHILE_LOADING_AFTER_S = 120.0
_LOAD_TIMEOUT_S = 1800.0
_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 30.0
STABLE_AFTER_S = 60.0


class State(StrEnum):
    DOWN = "down"
    LOADING = "loading"
    PROBING = "probing"
    READY = "ready"


class Loss(StrEnum):
    CRASHED = "crashed"
    STUCK = "stuck"
    KILLED = "killed"
    FROZEN = "frozen"
    OUTDATED = "outdated"
    LOAD_FAILED = "load_failed"
    PROBE_FAILED = "probe_failed"


def restart_delay_s(recent_losses: int) -> float:
    return 0.0 if recent_losses <= 1 else min(_FIRST_DELAY_S * 2.0 ** min(recent_losses - 2, 16), _LONGEST_DELAY_S)


def is_to_blame(workers_lost: int, last_loss: Loss) -> bool:
    """Whether a request that has seen this many workers go, all but the first while it ran alone, is their killer.

    A signal from outside is more likely an operator's than the request's doing, so it earns one more try. It cannot be
    excused for ever, since the kernel's answer to a lack of memory looks the same.
    """
    return workers_lost >= (2 if last_loss in (Loss.CRASHED, Loss.STUCK) else 3)


@dataclass
class Watchdog:
    """Counts ticks and reads no clock, so that a pause of the gateway itself is not held against a worker."""

    stuck_after_s: float
    _silent_s: float = 0.0
    _stalled_s: float = 0.0
    _loading_s: float = 0.0
    _oldest_job: int | None = None

    def heard(self) -> None:
        self._silent_s = 0.0

    def batch_ran(self) -> None:
        self._stalled_s = 0.0

    def tick(self, state: State, oldest_job: int | None) -> tuple[Loss, str] | None:
        self._silent_s += TICK_S
        self._stalled_s = self._stalled_s + TICK_S if oldest_job is not None and oldest_job == self._oldest_job else 0.0
        self._oldest_job = oldest_job
        is_loading = state is State.LOADING
        self._loading_s += TICK_S if is_loading else 0.0
        if self._silent_s > (_FROZEN_WHILE_LOADING_AFTER_S if is_loading else _FROZEN_AFTER_S):
            return Loss.FROZEN, f"it sent nothing for {self._silent_s:g} s"
        if self._stalled_s > self.stuck_after_s:
            return (
                Loss.STUCK,
                f"it finished no batch in {self.stuck_after_s:g} s; if that is normal, raise `stuck_after_s`",
            )
        if self._loading_s > _LOAD_TIMEOUT_S:
            return Loss.LOAD_FAILED, f"it was still loading after {_LOAD_TIMEOUT_S:g} s"
        return None
