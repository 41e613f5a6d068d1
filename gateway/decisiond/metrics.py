"""Counters and histograms. Labels hold names from the configuration and fixed words, never a caller's text."""

from collections.abc import Sequence
from functools import cache
from itertools import product

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram, Metric, values
from prometheus_client.registry import Collector


class _UnlockedValue(values.MutexValue):
    """Only the event loop counts, and taking a lock twenty times a request would be most of what metrics cost."""

    def inc(self, amount: float) -> None:
        self._value += amount


values.ValueClass = _UnlockedValue
prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_BATCH_TOKENS = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)

_CONFIDENCE = tuple(tenth / 10 for tenth in range(1, 11))

NO_MODEL = ""

REQUESTS = Counter("decisiond_requests", "Decision requests, by HTTP status (499: the caller left).", ["model", "code"])
BULK_STATES = Counter("decisiond_bulk_states", "States of batch requests, by their own status.", ["model", "code"])
QUESTIONS = Counter("decisiond_questions", "Questions answered.", ["model", "type"])
STAGE_SECONDS = Histogram(
    "decisiond_request_seconds", "Time in each stage of a request.", ["model", "stage"], buckets=_SECONDS
)
INPUT_TOKENS = Counter("decisiond_input_tokens", "Tokens answered, with each state counted once.", ["model"])
PROMPT_TOKENS = Counter("decisiond_prompt_tokens", "Tokens answered, with every prompt counted whole.", ["model"])
COMPUTED_TOKENS = Counter("decisiond_computed_tokens", "Tokens run for requests that were answered.", ["model"])
OVERHEAD_TOKENS = Counter("decisiond_overhead_tokens", "Tokens run for no answered request.", ["model", "reason"])
WORKER_TOKENS = Counter("decisiond_worker_tokens", "All tokens that a worker ran.", ["model", "worker"])
WORKER_BUSY_SECONDS = Counter("decisiond_worker_busy_seconds", "Time spent running batches.", ["model", "worker"])
WORKER_MODEL_SECONDS = Counter("decisiond_worker_model_seconds", "Of that, time in llama.cpp.", ["model", "worker"])
BATCH_TOKENS = Histogram("decisiond_batch_tokens", "Tokens in one batch.", ["model"], buckets=_BATCH_TOKENS)
PREFIX_LOOKUPS = Counter("decisiond_prefix_cache_lookups", "States looked up in a worker's cache.", ["model", "result"])
PREFIX_HIT_TOKENS = Counter("decisiond_prefix_cache_hit_tokens", "Tokens that those lookups found.", ["model"])
MEDIA_ENCODED = Counter("decisiond_media_encoded", "Pictures and clips run through the encoder.", ["model"])
WORKER_RESTARTS = Counter("decisiond_worker_restarts", "Workers replaced.", ["model", "reason"])
RETRIES = Counter("decisiond_retries", "Requests sent again because their worker was lost.", ["model"])
CONFIDENCE = Histogram("decisiond_confidence", "Confidence of answers.", ["model", "type"], buckets=_CONFIDENCE)
ANSWER_CACHE = Counter("decisiond_answer_cache_questions", "Questions looked up in the cache.", ["model", "result"])
UPSTREAM_CALLS = Counter("decisiond_upstream_calls", "Calls to a provider, by how they ended.", ["model", "outcome"])
SPEND = Counter("decisiond_spend_usd", "What providers charged, or may have.", ["model", "tenant"])
ROUTE_ANSWERS = Counter("decisiond_route_answers", "Requests of a route that a target answered.", ["route", "model"])
FALLBACKS = Counter("decisiond_fallbacks", "Times that a route went past a target.", ["route", "model", "reason"])
ESCALATIONS = Counter("decisiond_escalated_questions", "Unsure answers asked again.", ["route", "result"])
SHADOW_REQUESTS = Counter("decisiond_shadow_requests", "Requests copied to a shadow.", ["route", "result"])
SHADOW_ANSWERS = Counter("decisiond_shadow_answers", "Whether a shadow had the same winner.", ["route", "result"])
TENANT_REQUESTS = Counter("decisiond_tenant_requests", "Decision requests, by HTTP status.", ["tenant", "code"])
TENANT_TOKENS = Counter("decisiond_tenant_tokens", "Tokens that workers ran for a tenant.", ["tenant", "model"])
MODEL_LOADS = Counter("decisiond_model_loads", "Times that a model was loaded.", ["model"])
MODEL_UNLOADS = Counter("decisiond_model_unloads", "Times that a model was unloaded.", ["model", "reason"])
RELOADS = Counter("decisiond_config_reloads", "Reloads of the configuration.", ["result"])
RELOAD_FAILED = Gauge("decisiond_config_reload_failed", "1 if the latest reload failed, so an older file is running.")
STORE_ERRORS = Counter("decisiond_store_errors", "Failed calls to the store of limits and spend.")

_KINDS = ("noul", "choice", "score")
# The classes below make their series at start-up, so that the first error shows as an increase.
_COMMON_CODES = ("200", "422", "429", "499", "500", "502", "503", "504")
_TENANT_CODES = (*_COMMON_CODES, "402", "403")
_UNROUTED_CODES = ("400", "401", "403", "408", "413", "422", "500", "503")
_FALLBACK_REASONS = (
    *("unavailable", "system_overloaded", "deadline_exceeded", "cannot_take", "model_error", "budget_exhausted"),
    *(f"upstream_{fault}" for fault in ("outage", "malformed", "blocked", "bad_key", "no_credit")),
)

for _code in _UNROUTED_CODES:
    REQUESTS.labels(NO_MODEL, _code)


@cache
def series(counter: Counter, *labels: str | int) -> Counter:
    """`counter.labels`, for where it runs with every request."""
    return counter.labels(*labels)


def begin_tenant(name: str) -> None:
    for code in _TENANT_CODES:
        TENANT_REQUESTS.labels(name, code)


def begin_route(name: str, targets: Sequence[str], *, escalates: bool, has_shadow: bool) -> None:
    for target in targets:
        ROUTE_ANSWERS.labels(name, target)
    for target, reason in product(targets[:-1], _FALLBACK_REASONS):
        FALLBACKS.labels(name, target, reason)
    for result in ("answered", "failed") if escalates else ():
        ESCALATIONS.labels(name, result)
    for result in ("agree", "disagree") if has_shadow else ():
        SHADOW_ANSWERS.labels(name, result)
    for result in ("answered", "failed", "shed") if has_shadow else ():
        SHADOW_REQUESTS.labels(name, result)


class Snapshot(Collector):
    """All series as they are now, for another thread to write out."""

    def __init__(self) -> None:
        self._families = list(prometheus_client.REGISTRY.collect())

    def collect(self) -> list[Metric]:
        return self._families


class RequestMetrics:
    """The series of a name that callers use: a model's or a route's."""

    def __init__(self, name: str, is_bulk: bool = False) -> None:
        self.name = name
        for code in _COMMON_CODES:
            REQUESTS.labels(name, code)
            BULK_STATES.labels(name, code)
        self.parse_seconds = STAGE_SECONDS.labels(name, "parse")
        # A batch's minutes would hide the latency of interactive requests.
        self.total_seconds = STAGE_SECONDS.labels(name, "bulk_total" if is_bulk else "total")


class AnswerMetrics:
    """What a model has answered, local or hosted."""

    def __init__(self, model: str) -> None:
        self.questions = {kind: QUESTIONS.labels(model, kind) for kind in (*_KINDS, "hosted", "schema")}
        self.confidence = {kind: CONFIDENCE.labels(model, kind) for kind in _KINDS}
        self.input_tokens = INPUT_TOKENS.labels(model)
        self.prompt_tokens = PROMPT_TOKENS.labels(model)
        self.cache_hits = ANSWER_CACHE.labels(model, "hit")
        self.cache_misses = ANSWER_CACHE.labels(model, "miss")


class PoolMetrics:
    def __init__(self, model: str) -> None:
        self.queue_seconds = STAGE_SECONDS.labels(model, "queue")
        self.worker_seconds = STAGE_SECONDS.labels(model, "worker")
        self.shadow_tokens = OVERHEAD_TOKENS.labels(model, "shadow")
        self.loads = MODEL_LOADS.labels(model)
        self.computed_tokens = COMPUTED_TOKENS.labels(model)
        self.probe_tokens = OVERHEAD_TOKENS.labels(model, "probe")
        self.padding_tokens = OVERHEAD_TOKENS.labels(model, "padding")
        self.abandoned_tokens = OVERHEAD_TOKENS.labels(model, "abandoned")
        self.batch_tokens = BATCH_TOKENS.labels(model)
        self.prefix_hits = PREFIX_LOOKUPS.labels(model, "hit")
        self.prefix_misses = PREFIX_LOOKUPS.labels(model, "miss")
        self.prefix_hit_tokens = PREFIX_HIT_TOKENS.labels(model)
        self.media_encoded = MEDIA_ENCODED.labels(model)
        self.retries = RETRIES.labels(model)
