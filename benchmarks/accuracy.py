"""How often a model is right on `everyday.jsonl`: model-labelled questions about everyday tickets and posts."""

import argparse
import json
from collections import Counter
from pathlib import Path

from tests.harness import Gateway

QUESTIONS = Path(__file__).with_name("everyday.jsonl")


def is_right(answer: dict, label: object) -> bool:
    if answer["type"] == "noul":
        return (answer["noul"] > 0.5) == label
    return max(answer["probabilities"], key=answer["probabilities"].get) == str(label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="demo")
    source = parser.parse_args().source
    rows = [json.loads(line) for line in QUESTIONS.read_text(encoding="utf-8").splitlines()]
    asked, right, refused = Counter(), Counter(), Counter()
    with Gateway({"model": Path(source).resolve() if Path(source).exists() else source}) as gateway:
        for row in rows:
            kind, reply = row["question"]["type"], gateway.ask(row["state"], {"q": row["question"]})
            asked[kind] += 1
            refused[kind] += reply.status != 200
            right[kind] += reply.status == 200 and is_right(reply.json["answers"]["q"], row["label"])
    for kind, count in sorted(asked.items()):
        print(f"{kind:7} {right[kind]} of {count} right ({right[kind] / count:.0%}), {refused[kind]} refused")


if __name__ == "__main__":
    main()
