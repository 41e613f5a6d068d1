"""Keeps a few chunks of rows with the gateway, and hands them on in the input's order."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import takewhile

from decisiond.commands.batch.rows import Row
from decisiond.errors import StartupError
from decisiond.limits import MIB

# One is being answered while one drains and one is read, so the workers never wait.
_CHUNKS_AT_ONCE = 3
_FIRST_ROWS, _MOST_ROWS = 4, 512
_CHUNK_BYTES = MIB
# Progress shows, and is saved, a chunk at a time.
_CHUNK_S = 5.0


async def run_pipeline(
    rows: Iterator[Row],
    questions_bytes: int,
    settle: Callable[[Sequence[Row]], Awaitable[None]],
    write: Callable[[Sequence[Row]], None],
) -> None:
    running: deque[tuple[list[Row], asyncio.Task[float]]] = deque()
    most_rows = _FIRST_ROWS

    async def seconds_to_settle(chunk: Sequence[Row]) -> float:
        started = time.monotonic()
        await settle(chunk)
        return time.monotonic() - started

    try:
        while True:
            while len(running) < _CHUNKS_AT_ONCE and (chunk := _take(rows, most_rows, questions_bytes)):
                running.append((chunk, asyncio.create_task(seconds_to_settle(chunk))))
            if not running:
                return
            chunk, task = running.popleft()
            try:
                seconds = await task
            except StartupError:
                # These may have been paid for.
                write(list(takewhile(lambda row: row.is_settled, chunk)))
                raise
            write(chunk)
            in_time = int(len(chunk) * _CHUNK_S / max(seconds, 1e-6))
            most_rows = min(max(in_time, _FIRST_ROWS), 2 * most_rows, _MOST_ROWS)
    finally:
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)


def _take(rows: Iterator[Row], most_rows: int, questions_bytes: int) -> list[Row]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        # A row's answers are about as long as the questions.
        size += sum(map(len, row.fields.values())) + questions_bytes
        if len(chunk) == most_rows or size >= _CHUNK_BYTES:
            break
    return chunk
