"""A request inside a pool, and the gateway's estimate of its work. The gateway has no tokeniser."""

from dataclasses import dataclass, field
from typing import NamedTuple

from decisiond.backends.base import Terms
from decisiond.backends.pool.affinity import BLOCK_BYTES, block_hashes
from decisiond.decisions import BYTES_PER_TOKEN, MEDIA_TOKENS, DecisionRequest
from decisiond_worker.protocol.types import Answer, ModelInfo

BLOCK_TOKENS = BLOCK_BYTES // BYTES_PER_TOKEN
_TEMPLATE_TOKENS = 20


class Lane(NamedTuple):
    """A scope's bulk work waits apart from the rest of its work."""

    scope: str
    is_bulk: bool


@dataclass(eq=False, slots=True)
class Ticket:
    request: DecisionRequest
    terms: Terms
    size: int
    state_tokens: int
    """Paid once by each worker that takes any of the questions."""
    question_tokens: tuple[int, ...]
    blocks: list[int]
    may_split: bool
    answers: dict[int, Answer] = field(default_factory=dict)
    computed_tokens: int = 0
    parts: list[Part] = field(default_factory=list)

    @classmethod
    def estimate(cls, request: DecisionRequest, terms: Terms, model: ModelInfo) -> Ticket:
        # Media comes before the state. Each item is counted, and recognised, as a text of a typical picture's length.
        state = b"".join(item.digest.ljust(MEDIA_TOKENS * BYTES_PER_TOKEN) for item in request.media) + request.state
        # What is past the context will be cut or refused.
        state_tokens = min(len(state) // BYTES_PER_TOKEN, model.context)
        each = _TEMPLATE_TOKENS + (0 if model.shares_state else state_tokens)
        return cls(
            request=request,
            terms=terms,
            size=request.size,
            state_tokens=state_tokens if model.shares_state else 0,
            question_tokens=tuple(
                min(each + question.size // BYTES_PER_TOKEN, model.context) for question in request.questions
            ),
            blocks=block_hashes(request.tenant, state[: state_tokens * BYTES_PER_TOKEN]) if model.shares_state else [],
            # Another worker would encode the media again.
            may_split=not (model.joint_questions or request.media),
        )

    @property
    def scope(self) -> str:
        """Whose turn it waits for, and whose cache it uses. No tenant's name has a line break."""
        return f"{self.request.tenant}\nshadow" if self.terms.is_shadow else self.request.tenant

    @property
    def lane(self) -> Lane:
        return Lane(self.scope, self.terms.is_bulk)

    @property
    def tokens(self) -> int:
        return self.state_tokens + sum(self.question_tokens)

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.question_tokens)


@dataclass(eq=False, slots=True)
class Part:
    """Those of a ticket's questions that go to one worker together."""

    ticket: Ticket
    questions: range
    workers_lost: int = 0
    has_waited: bool = False
    job: int | None = None
    worker: int | None = None
    tokens_left: int = 0

    @property
    def runs_alone(self) -> bool:
        """If it is what killed its worker, it must not take others down again."""
        return self.workers_lost > 0

    @property
    def question_tokens(self) -> tuple[int, ...]:
        return self.ticket.question_tokens[self.questions.start : self.questions.stop]
