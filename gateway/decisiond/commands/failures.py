"""What an error from the gateway means, for a command and for a batch run. No I/O."""

from dataclasses import dataclass
from enum import Enum, auto
from http import HTTPStatus
from typing import Any, Self

_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 10.0


class Blame(Enum):
    ROW = auto()
    MOMENT = auto()
    """It will pass."""
    ROW_OR_MODEL = auto()
    RUN = auto()
    """Every row would meet it."""


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    message: str
    fields: frozenset[str] = frozenset()
    """The fields of the body that a 422 names."""
    retry_after_s: float = 0.0

    @classmethod
    def of(cls, status: int, body: Any, retry_after_s: float = 0.0) -> Self:
        match body:
            case {"detail": {"message": str(message)}}:
                return cls(status, message, retry_after_s=retry_after_s)
            case {"detail": list(faults)}:
                fields = frozenset(field for fault in faults for field in fault["loc"][1:2])
                return cls(status, "; ".join(map(_describe, faults)), fields)
        return cls(
            status, f"HTTP status {status}, with no reply that decisiond would give", retry_after_s=retry_after_s
        )

    @property
    def blame(self) -> Blame:
        """For an error in one state's place."""
        if self.status in _PASSING:
            return Blame.MOMENT
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return Blame.ROW_OR_MODEL
        return Blame.ROW if self.status == HTTPStatus.UNPROCESSABLE_ENTITY else Blame.RUN

    @property
    def is_about_the_body(self) -> bool:
        """For a whole request: its size or its JSON, which one of its rows may have caused."""
        is_unreadable = self.status == HTTPStatus.UNPROCESSABLE_ENTITY and self.fields <= {"states"}
        return is_unreadable or self.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE


def pause_s(fruitless_tries: int, advised_s: float) -> float:
    return max(min(_FIRST_PAUSE_S * 2.0 ** min(fruitless_tries, 10), _LONGEST_PAUSE_S), advised_s)


def _describe(fault: dict[str, Any]) -> str:
    # A state's index in one request means nothing to the reader, who is given the row's number.
    location = fault["loc"][3:] if fault["loc"][1:2] == ["states"] else fault["loc"][1:]
    message = fault["msg"].replace("send `truncate: true`", "pass --truncate")
    return f"{'.'.join(map(str, location))}: {message}".removeprefix(": ")
