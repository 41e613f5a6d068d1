"""`GET /v1/status`: how the models that one tenant can reach are doing. It names no tenant, and counts none apart."""

from typing import Literal

from prometheus_client import Counter
from typing_extensions import TypedDict

from decisiond import metrics
from decisiond.backends.pool.lifecycle import State
from decisiond.backends.pool.local import LocalModel
from decisiond.backends.pool.runtime_status import RuntimeStatus, build_runtime_status
from decisiond.backends.pool.supervisor import Supervisor
from decisiond.backends.remote import RemoteModel
from decisiond.deployment import Deployment, Model
from decisiond.tenants.tenant import Tenant

LocalState = Literal["ready", "loading", "unloaded", "down"]
HostedState = Literal["ready", "paused", "down"]


class CacheStatus(TypedDict):
    hits: int
    lookups: int


class WorkerStatus(RuntimeStatus):
    device: str
    state: State


class QueueStatus(TypedDict):
    requests: int
    tokens: int


class LocalStatus(TypedDict):
    name: str
    kind: Literal["local"]
    state: LocalState
    workers: list[WorkerStatus]
    queue: QueueStatus
    prefix_cache: CacheStatus
    answer_cache: CacheStatus


class HostedStatus(TypedDict):
    name: str
    kind: Literal["hosted"]
    state: HostedState
    provider: str
    breaker: Literal["closed", "open"]
    answer_cache: CacheStatus


class RouteStatus(TypedDict):
    name: str
    state: Literal["ready", "down"]
    models: list[str]


class Status(TypedDict):
    models: list[LocalStatus | HostedStatus]
    routes: list[RouteStatus]


def status_for(deployment: Deployment, tenant: Tenant) -> Status:
    models, local_only = deployment.models, tenant.config.local_only
    reach = {route: route.answering_models(local_only) for route in deployment.router.open_to(tenant)}
    reachable = {name for names in reach.values() for name in names}
    return Status(
        models=[_model_status(model) for name, model in models.items() if name in reachable],
        routes=[
            RouteStatus(name=route.name, state="ready" if route.is_usable_for(local_only) else "down", models=names)
            for route, names in reach.items()
            if not route.is_model
        ],
    )


def _model_status(model: Model) -> LocalStatus | HostedStatus:
    answer_cache = _cache_status(metrics.ANSWER_CACHE, model.name)
    if isinstance(model, RemoteModel):
        return HostedStatus(
            name=model.name,
            kind="hosted",
            state=_hosted_state(model),
            provider=model.config.provider,
            breaker="open" if model.breaker.is_open else "closed",
            answer_cache=answer_cache,
        )
    pool = model.pool
    return LocalStatus(
        name=model.name,
        kind="local",
        state=_local_state(model),
        workers=[_build_worker_status(supervisor) for supervisor in pool.supervisors],
        queue=QueueStatus(requests=len(pool.queue), tokens=pool.queue.tokens),
        prefix_cache=_cache_status(metrics.PREFIX_LOOKUPS, model.name),
        answer_cache=answer_cache,
    )


def _build_worker_status(supervisor: Supervisor) -> WorkerStatus:
    return WorkerStatus(
        device=supervisor.device, state=supervisor.state, **build_runtime_status(supervisor.load_result)
    )


def _local_state(model: LocalModel) -> LocalState:
    if model.pool.has_ready_worker:
        return "ready"
    if any(each.state is not State.DOWN for each in model.pool.supervisors):
        return "loading"
    return "unloaded" if model.is_usable and not model.is_loaded else "down"


def _hosted_state(model: RemoteModel) -> HostedState:
    if model.breaker.is_open:
        return "down"
    return "ready" if model.is_usable else "paused"


def _cache_status(lookups: Counter, model: str) -> CacheStatus:
    hits, misses = (_total(lookups.labels(model, result)) for result in ("hit", "miss"))
    return CacheStatus(hits=hits, lookups=hits + misses)


def _total(series: Counter) -> int:
    (family,) = series.collect()
    return int(family.samples[0].value)
