"""Every way in which the gateway says no. Each error carries its status, and its message gives the remedy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self


class StartupError(Exception):
    """Something that the operator must put right. The command prints the message and exits."""


class GatewayError(Exception):
    status = 500
    error_type = "internal_error"

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


@dataclass(frozen=True)
class Fault:
    """`location` is the path to the field inside the body."""

    location: tuple[str | int, ...]
    message: str
    code: str


class InvalidRequest(GatewayError):
    status = 422
    error_type = "invalid_request"

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(faults[0].message)
        self.faults = faults

    @classmethod
    def at(cls, location: tuple[str | int, ...], message: str, code: str) -> Self:
        return cls([Fault(location, message, code)])


class CannotTake(InvalidRequest):
    """The request is sound, but is past what this model takes. Another may answer it."""


class BudgetSpent(GatewayError):
    status = 402
    error_type = "budget_exhausted"


class Forbidden(GatewayError):
    status = 403
    error_type = "permission_error"


class RateLimited(GatewayError):
    status = 429
    error_type = "rate_limit_exceeded"


class UpstreamFault(GatewayError):
    status = 502

    def __init__(self, error_type: str, message: str) -> None:
        super().__init__(message)
        self.error_type = error_type


class Unauthenticated(GatewayError):
    status = 401
    error_type = "authentication_error"


class SlowSender(GatewayError):
    status = 408
    error_type = "request_timeout"


class BodyTooLarge(GatewayError):
    status = 413
    error_type = "request_too_large"


class UnsupportedEncoding(GatewayError):
    status = 415
    error_type = "unsupported_encoding"


class Overloaded(GatewayError):
    status = 429
    error_type = "system_overloaded"


class ModelFault(GatewayError):
    status = 500
    error_type = "model_error"


class Unavailable(GatewayError):
    status = 503
    error_type = "unavailable"


class Draining(Unavailable):
    """Another replica will take the request."""


class DeadlineExceeded(GatewayError):
    status = 504
    error_type = "deadline_exceeded"
