"""What a front and a backend say to each other: our own request and decision, so that the hop loses nothing."""

import msgspec

from decisiond.decisions import DecisionRequest
from decisiond.errors import (
    CannotTake,
    DeadlineExceeded,
    Draining,
    Fault,
    GatewayError,
    InvalidRequest,
    ModelFault,
    Overloaded,
    Unavailable,
)
from decisiond_worker.protocol.types import Message

PATH = "/relay/1"
TENANT_HEADER = "X-Decisiond-Tenant"
PREFIX_HEADER = "X-Decisiond-Prefix"

_PASSED_ON = {kind.__name__: kind for kind in (DeadlineExceeded, Draining, ModelFault, Overloaded, Unavailable)}
_REFUSALS = {kind.__name__: kind for kind in (InvalidRequest, CannotTake)}


class Asked(Message, frozen=True):
    """After `request` come the front's `Terms`."""

    model: str
    request: DecisionRequest
    seconds: float
    weight: float = 1.0
    queue_share: float = 1.0
    is_contended: bool = False
    is_bulk: bool = False
    is_shadow: bool = False
    has_alternative: bool = False


class Refusal(msgspec.Struct, frozen=True):
    kind: str
    message: str
    retry_after_s: float | None = None
    faults: tuple[Fault, ...] = ()

    def as_error(self) -> GatewayError | None:
        """None for what is no concern of the front's caller, such as a wrong key or model name."""
        if self.kind in _REFUSALS and self.faults and self.faults[0].code not in ("unknown_model", "relay_invalid"):
            return _REFUSALS[self.kind](self.faults)
        return _PASSED_ON[self.kind](self.message, self.retry_after_s) if self.kind in _PASSED_ON else None


def refusal_body(error: GatewayError) -> tuple[int, dict[str, object]]:
    faults = tuple(error.faults) if isinstance(error, InvalidRequest) else ()
    return error.status, msgspec.structs.asdict(Refusal(type(error).__name__, str(error), error.retry_after_s, faults))
