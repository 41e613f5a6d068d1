"""What routing and the API know of anything that answers questions."""

import math
from dataclasses import dataclass
from datetime import date
from typing import Protocol

from msgspec import Struct

from decisiond.decisions import Decision, DecisionRequest
from decisiond_worker.protocol.types import MediaKind, ModelInfo


class Purse(Protocol):
    """A tenant's budget."""

    async def reserve(self, usd: float) -> Reservation:
        """Raises if the budget does not cover it, or cannot be checked."""


class Reservation(Protocol):
    async def settle(self, usd: float) -> None:
        """What was really spent. A reservation that is never settled stays spent."""


class Terms(Struct, frozen=True):
    """On what terms a backend is asked."""

    seconds: float = math.inf
    """How long it has."""
    is_rushed: bool = False
    """Earlier attempts have used up some of its time."""
    has_alternative: bool = False
    """The caller will be answered even if this fails, so refusing at once is better than a long wait."""
    is_shadow: bool = False
    is_bulk: bool = False
    """Nobody is waiting at a screen, so it yields to every interactive request."""
    weight: float = 1.0
    queue_share: float = 1.0
    is_contended: bool = False
    """There are other tenants."""
    purse: Purse | None = None


@dataclass(frozen=True)
class Listing:
    """`info` is known once a local model has loaded."""

    description: str
    release_date: date
    media: tuple[MediaKind, ...] | None
    info: ModelInfo | None = None


class Backend(Protocol):
    name: str
    is_local: bool
    """Its data stays with the operator."""
    is_remote: bool
    """It is another server, whose weights can change unseen."""
    fall_back_after_s: float
    """The longest wait for it when there is an alternative."""

    @property
    def is_usable(self) -> bool: ...

    @property
    def is_busy(self) -> bool: ...

    @property
    def has_independent_questions(self) -> bool:
        """Known to give a question the same answer whatever is asked beside it."""

    @property
    def weights_id(self) -> str:
        """Changes whenever the same input might get another answer."""

    def might_take(self, request: DecisionRequest) -> bool:
        """False if it is known, without asking, to refuse this request."""

    def listing(self) -> Listing: ...

    async def decide(self, request: DecisionRequest, terms: Terms) -> Decision:
        """Cancelling the call drops its work. Raises TimeoutError when `terms.seconds` have passed."""
