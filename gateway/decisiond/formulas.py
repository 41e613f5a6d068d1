"""What follows from an answer's probabilities, by TypeSafe's formulas, whichever backend gave them."""

from collections.abc import Sequence


def winner(probabilities: Sequence[float]) -> int:
    return probabilities.index(max(probabilities))


def choice_confidence(probabilities: Sequence[float]) -> float:
    return above_chance(max(probabilities), len(probabilities))


def above_chance(probability: float, options: int) -> float:
    """0 for the winner of a uniform distribution, 1 for a certain one."""
    chance = 1 / options
    return 1.0 if chance == 1 else max(0.0, (probability - chance) / (1 - chance))


def mean_level(probabilities: Sequence[float]) -> float:
    return sum(level * probability for level, probability in enumerate(probabilities))


def score_confidence(probabilities: Sequence[float]) -> float:
    """1 less the spread around the likeliest level, over the spread of a uniform distribution around its middle."""
    count, likeliest = len(probabilities), winner(probabilities)
    if count == 1:
        return 1.0
    spread = sum(probability * abs(level - likeliest) for level, probability in enumerate(probabilities))
    uniform_spread = count * count // 4 / count
    return max(0.0, 1 - spread / uniform_spread)


def confidence(kind: str, probabilities: Sequence[float]) -> float:
    """For a noul this is |2p - 1|."""
    return score_confidence(probabilities) if kind == "score" else choice_confidence(probabilities)
