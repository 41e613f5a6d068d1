"""How many of a batch's states are asked at once. No I/O.

Enough to keep the workers' batches full, and so few that none spends its deadline behind the others.
"""

from dataclasses import dataclass

_FIRST_STATES, _FEWEST_STATES, _MOST_STATES = 4, 2, 64
_MOST_TEXT_BYTES = 256 * 1024
_COMFORTABLE_S = 5.0


@dataclass(slots=True)
class Window:
    states: int = 0
    text_bytes: int = 0
    _width: int = _FIRST_STATES
    _ceiling: int = _MOST_STATES

    @property
    def has_room(self) -> bool:
        is_short = self.states < _FEWEST_STATES or self.text_bytes < _MOST_TEXT_BYTES
        return is_short and self.states < min(self._width, self._ceiling)

    def enter(self, text_bytes: int) -> None:
        self.states += 1
        self.text_bytes += text_bytes

    def leave(self, text_bytes: int) -> None:
        self.states -= 1
        self.text_bytes -= text_bytes

    def note_answer(self, seconds: float) -> None:
        width = self._width + 1 if seconds < _COMFORTABLE_S else self._width - 1
        self._width = min(max(width, _FEWEST_STATES), _MOST_STATES)

    def narrow_for_full_queue(self) -> bool:
        """False if the refused state was alone, so that the queue is full of other callers' work."""
        self._ceiling = max(self.states - 1, 1)
        return self.states > 1
