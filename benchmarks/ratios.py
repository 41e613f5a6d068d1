"""One server's rates over those of its baselines."""

import statistics
from collections.abc import Iterable


def format_ratios(measurements: Iterable[dict[str, float]], label: str, baseline_labels: list[str]) -> str:
    """Each measurement has a rate for every label. `label` is compared with the best baseline in that measurement."""
    ratios = [rates[label] / max(rates[baseline] for baseline in baseline_labels) for rates in measurements]
    return f"geometric mean {statistics.geometric_mean(ratios):.2f} ({', '.join(f'{ratio:.2f}' for ratio in ratios)})"
