"""Reloads the configuration on SIGHUP, and when its file changes."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from decisiond import metrics
from decisiond.blueprint import Blueprint
from decisiond.errors import StartupError
from decisiond.fleet import Fleet
from decisiond.logs import log_event

_POLL_S = 0.5


class Reloader:
    """The file is polled and compared by content, which sees a ConfigMap's symlink swap as it sees an editor's save."""

    def __init__(self, file: Path | None, redraw: Callable[[Blueprint], Blueprint]) -> None:
        """Make it before the file is first read, so that no change is missed."""
        self._file, self._redraw = file, redraw
        self._tried = self._read()
        self._is_asked = asyncio.Event()
        self._results = {result: metrics.RELOADS.labels(result) for result in ("ok", "failed")}

    def listen_for_signal(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._is_asked.set)

    async def run(self, fleet: Fleet) -> None:
        previous = self._tried
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._is_asked.wait()
            content = self._read()
            # The first half of a file that is still being written may well be valid.
            if self._is_asked.is_set() or previous == content != self._tried:
                self._is_asked.clear()
                self._tried = content
                await self._reload(fleet)
            previous = content

    async def _reload(self, fleet: Fleet) -> None:
        try:
            await fleet.move_to(await _in_daemon_thread(lambda: self._redraw(fleet.blueprint)))
        except Exception as error:
            self._results["failed"].inc()
            metrics.RELOAD_FAILED.set(1)
            if isinstance(error, StartupError):
                log_event("reload_failed", logging.ERROR, reason=str(error))
            else:
                log_event("reload_failed", logging.ERROR, error)
        else:
            self._results["ok"].inc()
            metrics.RELOAD_FAILED.set(0)
            log_event("reloaded", models=",".join(fleet.current.models))

    def _read(self) -> bytes | None:
        try:
            return self._file.read_bytes() if self._file else None
        except OSError:
            return None


async def _in_daemon_thread(work: Callable[[], Blueprint]) -> Blueprint:
    """An executor's thread would keep the process from exiting until a download ended."""
    result: Future[Blueprint] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
