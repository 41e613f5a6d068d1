"""A gateway's status as tables in a terminal."""

from collections import Counter
from typing import TYPE_CHECKING

from rich.table import Column, Table
from rich.text import Text

from decisiond.commands.terminal import console, printable

if TYPE_CHECKING:
    from decisiond.api.status import CacheStatus, LocalStatus, Status

_COLOURS = {"ready": "green", "loading": "yellow", "paused": "yellow", "unloaded": "dim", "down": "red"}
_NOT_APPLICABLE = "-"


def show_status(status: Status) -> None:
    output = console()
    models = _table("MODEL", "STATE", "DEVICE", "RUNTIME", "QUEUE", "PREFIX HITS", "ANSWER HITS")
    for model in status["models"]:
        if model["kind"] == "local":
            cells = [
                _devices(model),
                _format_runtimes(model),
                str(model["queue"]["requests"]),
                _hits(model["prefix_cache"]),
            ]
        else:
            breaker = ", breaker open" if model["breaker"] == "open" else ""
            cells = [model["provider"] + breaker, *[_NOT_APPLICABLE] * 3]
        _add_row(models, model["name"], model["state"], *cells, _hits(model["answer_cache"]))
    output.print(models)
    if status["routes"]:
        routes = _table("ROUTE", "STATE", "MODELS")
        for route in status["routes"]:
            _add_row(routes, route["name"], route["state"], ", ".join(route["models"]))
        output.print()
        output.print(routes)


def _table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)


def _add_row(table: Table, name: str, state: str, *cells: str) -> None:
    table.add_row(printable(name), Text(printable(state), _COLOURS.get(state, "")), *map(printable, cells))


def _devices(model: LocalStatus) -> str:
    """A worker's own state is shown only where it differs from its model's."""
    labels = Counter(
        worker["device"] + ("" if model["state"] in (worker["state"], "unloaded") else f" ({worker['state']})")
        for worker in model["workers"]
    )
    return ", ".join(label if count == 1 else f"{count} x {label}" for label, count in labels.items())


def _format_runtimes(model: LocalStatus) -> str:
    # A 0.1.0 gateway sends neither field.
    labels = (" ".join(filter(None, [worker.get("runtime"), worker.get("precision")])) for worker in model["workers"])
    return ", ".join(dict.fromkeys(filter(None, labels))) or _NOT_APPLICABLE


def _hits(cache: CacheStatus) -> str:
    hits, lookups = cache["hits"], cache["lookups"]
    return f"{hits}/{lookups} ({hits / lookups:.0%})" if lookups else "0/0"
