"""A circuit breaker. It is told the time, and does no I/O."""

from dataclasses import dataclass

_FAULTS_TO_OPEN = 3
_FIRST_REST_S, _LONGEST_REST_S = 1.0, 30.0


@dataclass
class Breaker:
    """Open, it turns calls away. When its rest is over it lets one through, and that trial closes or reopens it."""

    _faults: int = 0
    _rest_s: float = 0.0
    _rests_until: float = 0.0
    _held_until: float = 0.0
    _has_trial: bool = False

    @property
    def is_open(self) -> bool:
        return self._rest_s > 0

    def wait_s(self, now: float) -> float:
        """0 if a call may go."""
        return max(self._rests_until - now, self._held_until - now, _FIRST_REST_S if self._has_trial else 0.0)

    def begin(self) -> bool:
        """Whether this call is the trial."""
        self._has_trial = self.is_open
        return self._has_trial

    def end(self, is_trial: bool, is_healthy: bool | None, now: float, *, at_once: bool = False) -> None:
        """`is_healthy` is None if the call showed neither. Calls from before the breaker opened say nothing new."""
        self._has_trial = self._has_trial and not is_trial
        if is_healthy is None or (self.is_open and not is_trial):
            return
        self._faults = 0 if is_healthy else self._faults + 1
        if is_healthy:
            self._rest_s = 0.0
        elif is_trial or at_once or self._faults >= _FAULTS_TO_OPEN:
            self._rest_s = min(max(2 * self._rest_s, _FIRST_REST_S), _LONGEST_REST_S)
            self._rests_until = now + self._rest_s

    def hold(self, seconds: float, now: float) -> None:
        """The other side has asked for a pause, which is no fault."""
        self._held_until = max(self._held_until, now + seconds)
