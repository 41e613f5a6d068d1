"""An answer as probability bars in a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.progress_bar import ProgressBar
from rich.table import Table

from decisiond.commands.terminal import console, printable

_BAR_COLUMNS = 30


def show_answer(answer: Mapping[str, Any], reply: Mapping[str, Any]) -> None:
    outcomes = _outcomes(answer)
    best = max(probability for _, probability in outcomes)
    output, table = console(), Table.grid(padding=(0, 2))
    table.add_column(overflow="fold")
    table.add_column(justify="right", no_wrap=True)
    table.add_column()
    for label, probability in outcomes:
        is_best = probability == best
        colour = "green" if is_best else "blue"
        width = min(_BAR_COLUMNS, output.width // 3)
        bar = ProgressBar(1, probability, width, complete_style=colour, finished_style=colour)
        table.add_row(printable(label), f"{probability:.1%}", bar, style="bold" if is_best else None)
    output.print(table)
    output.print(printable(", ".join(_facts(answer, reply))), style="dim", soft_wrap=True)
    for warning in _warnings(answer, reply):
        output.print(printable(warning), style="yellow", soft_wrap=True)


def _outcomes(answer: Mapping[str, Any]) -> list[tuple[str, float]]:
    if answer["type"] == "noul":
        return [("yes", answer["noul"]), ("no", 1 - answer["noul"])]
    if answer["type"] == "score":
        return [(f"{level} {answer['legend'][level]}", share) for level, share in answer["probabilities"].items()]
    return list(answer["probabilities"].items())


def _facts(answer: Mapping[str, Any], reply: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{name} {answer[name]:.2f}" for name in ("score", "confidence") if name in answer)
    if "x_model" in answer:
        yield f"answered by {answer['x_model']} because {reply['model']} was unsure"
    else:
        yield f"answered by {reply['model']}" + (" as a canary" if reply.get("x_canary") else "")
    usage = reply["usage"]
    yield f"{usage['input_tokens']} input tokens"
    if "cost" in usage:
        yield f"USD {usage['cost']:.6f}"


def _warnings(answer: Mapping[str, Any], reply: Mapping[str, Any]) -> Iterator[str]:
    for passed in reply.get("x_passed_over", ()):
        yield f"Passed over {passed['model']}: {passed['reason']}"
    if reason := answer.get("x_escalation_failed"):
        yield f"The answer is unsure, and escalation failed: {reason}"
    for part, tokens in answer.get("x_truncated", {}).items():
        yield f"Cut to fit: {tokens} tokens ({part})"
