"""Two one-core workers beside one: on many clients' requests, and on one request with 64 questions."""

import random
import statistics

from benchmarks.race import measure_question_rate
from tests.harness import Gateway
from tests.models import timing_model
from tests.workloads import prose, questions, triage

ROUNDS = 3
WORKLOADS = {
    "triage": lambda rng: triage(rng, 2),
    "64 questions": lambda rng: [[{"state": prose(rng, 2), "questions": questions(rng, 64)}]],
}


def main() -> None:
    one, two = ({"m": {"source": timing_model(), "devices": ["cpu"] * count, "threads": 1}} for count in (1, 2))
    with Gateway(one) as alone, Gateway(two) as pair:
        for name, make in WORKLOADS.items():
            rounds = [make(random.Random()) for _ in range(ROUNDS)]
            rates = [[measure_question_rate(gateway.url, lanes) for gateway in (alone, pair)] for lanes in rounds]
            slower, faster = map(statistics.median, zip(*rates, strict=True))
            print(f"{name}: {slower:.2f} questions a second on one worker, {faster:.2f} on two ({faster / slower:.2f})")


if __name__ == "__main__":
    main()
