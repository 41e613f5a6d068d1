"""Token limits. Input over a limit is rejected unless the request sets `truncate`."""

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.protocol.types import Location
from decisiond_worker.tokens import Tokens

STATE: Location = ("state",)

# Indentation can make a deeply nested state this long, and tokenizing it would take a minute.
_MAX_RENDERED_CHARACTERS = 8_000_000


def check_rendered_size(num_characters: int) -> None:
    if num_characters > _MAX_RENDERED_CHARACTERS:
        reason = f"the state renders to more than {_MAX_RENDERED_CHARACTERS} characters; shorten it"
        raise UnsupportedInputError("max_tokens_exceeded", reason, STATE)


def count_tokens_to_truncate(num_prompt_tokens: int, num_state_tokens: int, context: int, truncate: bool) -> int:
    """Return the number of tokens to remove from the end of the state so that the prompt fits in `context`."""
    excess = num_prompt_tokens - context
    if excess <= 0:
        return 0
    counts = f"the prompt has {num_prompt_tokens} tokens and the model takes {context}"
    if excess > num_state_tokens:
        reason = f"{counts}, even with no state; shorten the question, send less media, or raise the model's `context`"
        raise UnsupportedInputError("max_tokens_exceeded", reason)
    if not truncate:
        reason = f"{counts}; shorten the state, raise the model's `context`, or send `truncate: true` to drop its end"
        raise UnsupportedInputError("max_tokens_exceeded", reason, STATE)
    return excess


def limit_tokens(tokens: Tokens, max_tokens: int, subject: str, truncate: bool) -> Tokens:
    """Apply a limit that the family was trained with to a part of a question, which `subject` names."""
    if len(tokens) > max_tokens and not truncate:
        reason = (
            f"{subject} has {len(tokens)} tokens and the limit is {max_tokens}; shorten it, or send `truncate: true`"
        )
        raise UnsupportedInputError("max_tokens_exceeded", reason)
    return tokens[:max_tokens]


def collect_truncations(**counts_by_part: int) -> dict[str, int]:
    return {part: count for part, count in counts_by_part.items() if count}
