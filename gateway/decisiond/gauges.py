"""Gauges, read from the running deployment at each scrape. So a model that a reload removes leaves none behind."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from decisiond.backends.pool.lifecycle import State
from decisiond.backends.pool.local import LocalModel
from decisiond.backends.remote import RemoteModel
from decisiond.fleet import Fleet
from decisiond.tenants.budget import current_period


def _gauge(
    name: str, description: str, labels: list[str], samples: Iterable[tuple[list[str], float]]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"decisiond_{name}", description, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


class FleetGauges(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[GaugeMetricFamily]:
        fleet, models = self._fleet, self._fleet.current.models.values()
        local = [model for model in models if isinstance(model, LocalModel)]
        queues = [([model.name], model.pool.queue) for model in local]
        yield _gauge(
            "queue_requests",
            "Requests that wait for a worker.",
            ["model"],
            ((name, len(queue)) for name, queue in queues),
        )
        yield _gauge(
            "queue_tokens",
            "Estimated tokens admitted and unanswered.",
            ["model"],
            ((name, queue.tokens) for name, queue in queues),
        )
        yield _gauge(
            "queue_bytes", "Bytes admitted and unanswered.", ["model"], ((name, queue.bytes) for name, queue in queues)
        )
        yield _gauge(
            "queue_fill",
            "The queue's share of its nearest bound.",
            ["model"],
            ((name, each.fill) for name, each in queues),
        )
        states = (
            ([model.name, str(worker), state], supervisor.state is state)
            for model in local
            for worker, supervisor in enumerate(model.pool.supervisors)
            for state in State
        )
        yield _gauge("worker_state", "1 for the state that a worker is in.", ["model", "worker", "state"], states)
        yield _gauge(
            "model_loaded",
            "1 if a local model is in memory.",
            ["model"],
            (([each.name], each.is_loaded) for each in local),
        )
        breakers = (
            ([each.name], each.breaker.is_open if isinstance(each, RemoteModel) else each.is_down) for each in models
        )
        yield _gauge("breaker_open", "1 while routes pass a model over for its faults.", ["model"], breakers)
        for name, description, sizes in (
            ("memory_bytes", "What the loaded models are counted as taking.", fleet.residency.bytes_in_use()),
            ("memory_budget_bytes", "The budget for that.", fleet.residency.budget),
        ):
            yield _gauge(name, description, ["device"], (([device], size) for device, size in sizes.items()))
        yield _gauge("answer_cache_bytes", "The size of the answer cache.", [], [([], fleet.current.cache.held_bytes)])
        budgets = {name: each.config.budget for name, each in fleet.current.tenants.items() if each.config.budget}
        yield _gauge(
            "budget_usd",
            "A tenant's budget for its period.",
            ["tenant"],
            (([name], budget.usd) for name, budget in budgets.items()),
        )
        spent = (([name], fleet.store.spent_usd.get((name, current_period(each)), 0)) for name, each in budgets.items())
        yield _gauge("budget_spent_usd", "How much of it was spent, as last seen.", ["tenant"], spent)
