"""Which workers take a request's questions. Pure functions; every quantity is in estimated tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

# Waiting delays one request. Recomputing also takes the worker from every request behind it, and evicts other states.
_RECOMPUTE_WEIGHT = 3
# A message, a pass and the template's start, which a second worker adds even for an empty state.
_SPLIT_OVERHEAD_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Candidate:
    worker: int
    backlog: int
    cold_tokens: int
    """How much of the state this worker would have to compute."""
    waited: float
    """How long earlier requests have waited for this worker because it holds this prefix."""
    recent_work: float


def choose_worker(candidates: Sequence[Candidate]) -> tuple[Candidate, float]:
    """The worker, and how much busier it is than the least busy one.

    Waiting for a prefix adds up over requests. A conversation's prefix is new at each turn, so it stays where it is. A
    preamble that many requests wait for is soon worth computing on another worker too.
    """

    def cost(each: Candidate) -> tuple[float, float]:
        waited = each.waited if each.cold_tokens < coldest else 0
        return each.backlog + _RECOMPUTE_WEIGHT * each.cold_tokens + waited, each.recent_work

    coldest = max(each.cold_tokens for each in candidates)
    chosen = min(candidates, key=cost)
    return chosen, chosen.backlog - min(each.backlog for each in candidates)


def split(
    question_tokens: Sequence[int], chosen: Candidate, idle: Sequence[Candidate]
) -> list[tuple[Candidate, range]]:
    """Adds idle workers for as long as each saves more time than the work that it repeats."""
    total = sum(question_tokens)
    workers, starts = [chosen], [chosen.backlog + chosen.cold_tokens]
    finish = float(starts[0] + total)
    for helper in sorted(idle, key=lambda each: each.cold_tokens)[: len(question_tokens) - 1]:
        repeated = helper.cold_tokens + _SPLIT_OVERHEAD_TOKENS
        sooner = (sum(starts) + repeated + total) / (len(workers) + 1)
        if (finish - max(sooner, *starts)) * len(workers) <= repeated:
            break
        workers.append(helper)
        starts.append(repeated)
        finish = sooner

    middles = [end - tokens / 2 for end, tokens in zip(accumulate(question_tokens), question_tokens, strict=True)]
    shares = accumulate(finish - start for start in starts[:-1])
    cuts = [0, *(bisect_left(middles, share) for share in shares), len(question_tokens)]
    return [(worker, range(cuts[i], cuts[i + 1])) for i, worker in enumerate(workers) if cuts[i] < cuts[i + 1]]
