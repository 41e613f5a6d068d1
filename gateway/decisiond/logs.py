"""One line per event, as text or JSON. Nothing that a caller wrote is ever passed here."""

import json
import logging
import re
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

Fields = dict[str, object]

_NUMBERS = (int, float)
_PLAIN_VALUE = re.compile(r"[\w./:@,+-]+", re.ASCII)


def log_event(event: str, level: int = logging.INFO, error: BaseException | None = None, /, **fields: object) -> None:
    """Every request has a line, and by way of `logging` it would take several times as long."""
    if error:
        # Without its message, which may quote a body or a header.
        frames = reversed(traceback.extract_tb(error.__traceback__))
        places = ",".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        fields |= {"error": type(error).__name__, "at": places}
    second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
    line = _format(f"{_date_and_time(second)}.{millisecond:03}+00:00", _level_name(level), event, fields)
    # A full disk or a closed pipe must not fail a request.
    with suppress(OSError):
        sys.stderr.write(f"{line}\n")


def configure_logging(log_format: str) -> None:
    global _format
    _format = _json_line if log_format == "json" else _text_line
    logging.basicConfig(level=logging.WARNING, handlers=[_AsEvents()], force=True)
    logging.captureWarnings(True)
    logging.getLogger("decisiond").setLevel(logging.INFO)


class _AsEvents(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log_event(record.getMessage(), record.levelno, record.exc_info[1] if record.exc_info else None)


@lru_cache(maxsize=1)
def _date_and_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


@lru_cache
def _level_name(level: int) -> str:
    return logging.getLevelName(level).lower()


def _json_line(when: str, level: str, event: str, fields: Fields) -> str:
    return json.dumps({"time": when, "level": level, "event": event, **fields})


def _text_line(when: str, level: str, event: str, fields: Fields) -> str:
    pairs = [
        f"{name}={value if type(value) in _NUMBERS or _PLAIN_VALUE.fullmatch(str(value)) else json.dumps(value)}"
        for name, value in fields.items()
    ]
    return " ".join([when, level, *event.split(), *pairs])


_format: Callable[[str, str, str, Fields], str] = _text_line
