"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from decisiond.commands.terminal import printable

_LINE_EVERY_S = 10.0


class Meter:
    def __init__(self, bar: Progress, done: int, total: int) -> None:
        self._bar, self._done_before, self._total = bar, done, total
        self._task = bar.add_task(f"{done:,} of {total:,} rows", completed=done, total=total)
        self._started = self._next_line_at = time.monotonic()

    def tell(self, message: str) -> None:
        self._bar.console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def show(self, done: int) -> None:
        now = time.monotonic()
        rate = (done - self._done_before) / (now - self._started)
        left = timedelta(seconds=round((self._total - done) / rate))
        text = f"{done:,} of {self._total:,} rows, {rate:,.1f} a second, {left} left"
        self._bar.update(self._task, completed=done, description=text)
        if self._bar.disable and now >= self._next_line_at:
            self._next_line_at = now + _LINE_EVERY_S
            self.tell(text)


@contextmanager
def metered(done: int, total: int) -> Iterator[Meter]:
    console = Console(stderr=True)
    columns = BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield Meter(bar, done, total)
