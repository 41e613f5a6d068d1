"""A request inside a worker, from its prompts to its outcome."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from decisiond_worker.engine.sequence import SequenceState
from decisiond_worker.errors import ModelError, UnsupportedInputError
from decisiond_worker.families.base import Family, PromptScores, Rounds, ScoringTask
from decisiond_worker.protocol.messages import (
    EngineOutput,
    EngineRequest,
    RequestFailed,
    RequestOutcome,
    RequestPriority,
    RequestRejected,
)
from decisiond_worker.protocol.types import Answer, OutputSchema
from decisiond_worker.server.tracebacks import describe_error


@dataclass(eq=False, slots=True)
class RequestState:
    request_id: int
    cache_namespace: str
    priority: RequestPriority
    rounds: Rounds[Sequence[Answer]]
    max_generated_tokens: int = 0
    sequences: list[SequenceState] = field(default_factory=list)
    """Those of the current round."""
    num_cached_tokens: int = 0

    @property
    def is_round_finished(self) -> bool:
        # The last sequences finish last, so an unfinished round is detected at once.
        return all(sequence.is_finished for sequence in reversed(self.sequences))

    def advance_round(self) -> RequestOutcome | None:
        """Begin the next round and return None, or return the outcome."""
        try:
            scores: PromptScores = [sequence.scores for sequence in self.sequences]
            prompts = self.rounds.send(scores) if scores else next(self.rounds)
        except StopIteration as stop:
            return EngineOutput(
                self.request_id, tuple(map(self._add_cached_tokens, stop.value)), self.num_cached_tokens
            )
        except Exception as error:
            return _convert_error(self.request_id, error)
        self.sequences = [
            SequenceState(self.request_id, self.cache_namespace, prompt, self.priority.prefers_short_batches)
            for prompt in prompts
        ]
        return None

    def _add_cached_tokens(self, answer: Answer) -> Answer:
        if output := answer.structured_output:
            return replace(answer, structured_output=replace(output, num_cached_tokens=self.num_cached_tokens))
        return answer


Preprocessed = RequestState | RequestOutcome


def preprocess_in_steps(family: Family, request: EngineRequest) -> Iterator[Preprocessed | None]:
    """Yield None after each question, and the result last."""
    state_fields = request.request_id, request.cache_namespace, request.priority
    if schema := request.questions[0].output_schema:
        max_generated_tokens = schema.generated_field.max_tokens if schema.generated_field else 0
        state = RequestState(*state_fields, _run_structured_output(family, request, schema), max_generated_tokens)
    else:
        tasks: list[ScoringTask] = []
        try:
            for task in family.create_tasks(request):
                tasks.append(task)
                yield None
        except Exception as error:
            yield _convert_error(request.request_id, error)
            return
        state = RequestState(*state_fields, _run_scoring_tasks(tasks))
    yield state.advance_round() or state


def preprocess_request(family: Family, request: EngineRequest) -> Preprocessed:
    return next(filter(None, preprocess_in_steps(family, request)))


def _run_scoring_tasks(tasks: Sequence[ScoringTask]) -> Rounds[Sequence[Answer]]:
    scores = iter((yield [prompt for task in tasks for prompt in task.prompts]))
    return [answer for task in tasks for answer in task.build_answers(list(islice(scores, len(task.prompts))))]


def _run_structured_output(family: Family, request: EngineRequest, schema: OutputSchema) -> Rounds[Sequence[Answer]]:
    return [(yield from family.generate_structured_output(request, schema))]


def _convert_error(request_id: int, error: Exception) -> RequestRejected | RequestFailed:
    """Preprocessing and readout change no state that other requests use, so the worker survives their errors."""
    if isinstance(error, UnsupportedInputError):
        return RequestRejected(request_id, error.code, str(error), error.location or ("questions",))
    return RequestFailed(request_id, str(error) if isinstance(error, ModelError) else describe_error(error))
