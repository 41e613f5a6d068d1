"""What the dashboards show."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Panel:
    title: str
    sentence: str
    unit: str
    queries: dict[str, str]
    """By legend."""


@dataclass(frozen=True)
class Board:
    uid: str
    title: str
    variables: dict[str, str]
    """Each is a label, with the series that its values are taken from."""
    panels: list[Panel]


# In the large layout a front and its backend both count a request. One sees the callers, and the other the workers.
EDGE, POOL = 'component!="backend"', 'component!="front"'
JOB, MODEL, ROUTE, TENANT = (f'{label}=~"${label}"' for label in ("job", "model", "route", "tenant"))


def series(name: str, *filters: str) -> str:
    prefix = "" if name.startswith("process_") else "decisiond_"
    return f"{prefix}{name}{{{', '.join((JOB, *filters))}}}"


def gauge(by: str, name: str, *filters: str, combine: str = "sum") -> str:
    return f"{combine} by ({by}) ({series(name, *filters)})"


def rate(by: str, name: str, *filters: str) -> str:
    return f"sum by ({by}) (rate({series(name, *filters)}[$__rate_interval]))"


def share(by: str, name: str, part: str, *filters: str) -> str:
    return f"{rate(by, name, part, *filters)} / {rate(by, name, *filters)}"


def ratio(by: str, over: str, under: str, *filters: str) -> str:
    return f"{rate(by, over, *filters)} / {rate(by, under, *filters)}"


def quantile(level: float, by: str, name: str, *filters: str) -> str:
    return f"histogram_quantile({level}, {rate(f'le, {by}', f'{name}_bucket', *filters)})"


def mean(by: str, name: str, *filters: str) -> str:
    return ratio(by, f"{name}_sum", f"{name}_count", *filters)


def of_local_models(name: str) -> str:
    return f"sum({rate('model', name, POOL, MODEL)} and on (model) {series('model_loaded')})"


OVERVIEW = [
    Panel(
        "Requests",
        "By the model or route that callers named.",
        "reqps",
        {"{{model}}": rate("model", "requests_total", EDGE, MODEL)},
    ),
    Panel(
        "Questions", "By the model that answered.", "ops", {"{{model}}": rate("model", "questions_total", EDGE, MODEL)}
    ),
    Panel(
        "Our failures",
        "The share of requests that got a 5xx, which is what the error budget counts.",
        "percentunit",
        {"{{model}}": share("model", "requests_total", 'code=~"5.."', EDGE, MODEL)},
    ),
    Panel(
        "Requests not answered",
        "By status: 422 is a caller's mistake, 429 a limit or a full queue, and 499 a caller who left.",
        "reqps",
        {"{{code}}": rate("code", "requests_total", EDGE, MODEL, 'code!="200"')},
    ),
    Panel(
        "Latency",
        "Of answered requests, from the first byte to the reply.",
        "s",
        {
            f"{{{{model}}}} p{percent}": quantile(
                percent / 100, "model", "request_seconds", EDGE, MODEL, 'stage="total"'
            )
            for percent in (50, 99)
        },
    ),
    Panel(
        "Where the time goes",
        "A request's mean time in each stage. A growing queue stage means too few workers.",
        "s",
        {"{{stage}}": mean("stage", "request_seconds", POOL, MODEL, 'stage=~"parse|queue|worker"')},
    ),
    Panel(
        "Workers busy",
        "The share of time that a model's workers spend in batches.",
        "percentunit",
        {"{{model}}": f"avg by (model) (rate({series('worker_busy_seconds_total', MODEL)}[$__rate_interval]))"},
    ),
    Panel(
        "Fullest queue",
        "At 100% requests are refused with 429.",
        "percentunit",
        {"{{model}}": gauge("model", "queue_fill", MODEL, combine="max")},
    ),
    Panel(
        "Open breakers",
        "How many gateways are passing a model over for its faults.",
        "short",
        {"{{model}}": gauge("model", "breaker_open", MODEL)},
    ),
    Panel(
        "Running an old configuration",
        "How many gateways failed their latest reload.",
        "short",
        {"gateways": gauge("job", "config_reload_failed")},
    ),
    Panel(
        "Mean confidence",
        "A lasting move means that the inputs or the weights have changed.",
        "percentunit",
        {"{{model}} {{type}}": mean("model, type", "confidence", EDGE, MODEL)},
    ),
    Panel(
        "Batch states",
        "Rows of bulk work, by their own status.",
        "ops",
        {"{{code}}": rate("code", "bulk_states_total", MODEL)},
    ),
]

POOLS = [
    Panel(
        "Workers by state",
        "A model with none ready answers nothing.",
        "short",
        {"{{model}} {{state}}": gauge("model, state", "worker_state", MODEL)},
    ),
    Panel(
        "Workers replaced",
        "Per minute, by cause. The log's worker_lost has each one's last words.",
        "opm",
        {"{{model}} {{reason}}": f"60 * {rate('model, reason', 'worker_restarts_total', MODEL)}"},
    ),
    Panel(
        "Queued work",
        "Estimated tokens admitted and unanswered, which is what autoscaling follows.",
        "short",
        {"{{model}} {{instance}}": gauge("model, instance", "queue_tokens", MODEL)},
    ),
    Panel(
        "Wait for a worker",
        "The 99th percentile.",
        "s",
        {"{{model}}": quantile(0.99, "model", "request_seconds", MODEL, 'stage="queue"')},
    ),
    Panel(
        "Tokens run",
        "By worker. One that is far above the rest holds a popular prefix.",
        "ops",
        {"{{model}} {{instance}}/{{worker}}": rate("model, instance, worker", "worker_tokens_total", MODEL)},
    ),
    Panel(
        "Batch size",
        "Mean tokens in a batch. It grows with load.",
        "short",
        {"{{model}}": mean("model", "batch_tokens", MODEL)},
    ),
    Panel(
        "Time in llama.cpp",
        "As a share of the time in batches. The rest is planning, while the device waits.",
        "percentunit",
        {"{{model}}": ratio("model", "worker_model_seconds_total", "worker_busy_seconds_total", MODEL)},
    ),
    Panel(
        "Requests sent again",
        "Their worker was lost. Callers see only a delay.",
        "reqps",
        {"{{model}}": rate("model", "retries_total", MODEL)},
    ),
    Panel(
        "Models' memory",
        "What the loaded models are counted as taking, by device.",
        "bytes",
        {"{{instance}} {{device}}": gauge("instance, device", "memory_bytes")},
    ),
    Panel(
        "Gateways' memory",
        "Resident, without their workers. It should level off.",
        "bytes",
        {"{{instance}}": gauge("instance", "process_resident_memory_bytes")},
    ),
]

PREFIXES = [
    Panel(
        "Tokens saved",
        "The share of all prompts' tokens that did not have to be run.",
        "percentunit",
        {"{{model}}": "1 - " + ratio("model", "computed_tokens_total", "prompt_tokens_total", POOL, MODEL)},
    ),
    Panel(
        "Tokens asked and run",
        "Every prompt whole, each state once as hosted d1 bills it, and what was run.",
        "ops",
        {name: of_local_models(f"{name}_tokens_total") for name in ("prompt", "input", "computed")},
    ),
    Panel(
        "States found warm",
        "A fall after scaling or a rollout should pass as conversations settle.",
        "percentunit",
        {"{{model}}": share("model", "prefix_cache_lookups_total", 'result="hit"', MODEL)},
    ),
    Panel(
        "Tokens found warm",
        "From earlier requests, as against those shared within one.",
        "ops",
        {"{{model}}": rate("model", "prefix_cache_hit_tokens_total", MODEL)},
    ),
    Panel(
        "Stored answers used",
        "The share of questions that reached no model. Requests with no-cache are not counted.",
        "percentunit",
        {"{{model}}": share("model", "answer_cache_questions_total", 'result="hit"', EDGE, MODEL)},
    ),
    Panel(
        "Tokens for no answer",
        "Probes, padding, shadows, and callers who left.",
        "ops",
        {"{{reason}}": rate("reason", "overhead_tokens_total", MODEL)},
    ),
]

ROUTES = [
    Panel(
        "Who answers",
        "A route's requests, by the target that answered.",
        "reqps",
        {"{{route}}: {{model}}": rate("route, model", "route_answers_total", ROUTE)},
    ),
    Panel(
        "Fallback",
        "Why a target was passed over.",
        "reqps",
        {"{{route}}: {{model}} {{reason}}": f"{rate('route, model, reason', 'fallbacks_total', ROUTE)} > 0"},
    ),
    Panel(
        "Escalation",
        "Unsure questions asked again. Where that failed, the first answer stood.",
        "ops",
        {"{{route}} {{result}}": rate("route, result", "escalated_questions_total", ROUTE)},
    ),
    Panel(
        "Other servers' faults",
        "Calls to providers and backends that gave no answer.",
        "reqps",
        {"{{model}} {{outcome}}": rate("model, outcome", "upstream_calls_total", 'outcome!="ok"') + " > 0"},
    ),
    Panel(
        "Spend per hour",
        "What providers charged, or may have.",
        "currencyUSD",
        {"{{model}}": f"3600 * {rate('model', 'spend_usd_total')}"},
    ),
    Panel(
        "Shadow agreement",
        "The share of questions on which the shadow has the same winner.",
        "percentunit",
        {"{{route}}": share("route", "shadow_answers_total", 'result="agree"', ROUTE)},
    ),
    Panel(
        "Shadow requests",
        "A shadow is shed when either model is busy.",
        "reqps",
        {"{{route}} {{result}}": rate("route, result", "shadow_requests_total", ROUTE)},
    ),
]

TENANTS = [
    Panel("Requests", "By tenant.", "reqps", {"{{tenant}}": rate("tenant", "tenant_requests_total", EDGE, TENANT)}),
    Panel(
        "Requests not answered",
        "429 is a rate limit or a full queue, and 402 a spent budget.",
        "reqps",
        {"{{tenant}} {{code}}": rate("tenant, code", "tenant_requests_total", EDGE, TENANT, 'code!="200"')},
    ),
    Panel(
        "Share of the workers",
        "Of the tokens run. It follows the weights only while a pool is busy.",
        "percentunit",
        {"{{tenant}}": rate("tenant", "tenant_tokens_total", TENANT) + f" / scalar({rate('', 'tenant_tokens_total')})"},
    ),
    Panel(
        "Spend per hour",
        "On hosted models.",
        "currencyUSD",
        {"{{tenant}}": f"3600 * {rate('tenant', 'spend_usd_total', TENANT)}"},
    ),
    Panel(
        "Budget used",
        "In the current period, as of the latest priced call.",
        "percentunit",
        {
            "{{tenant}}": " / ".join(
                gauge("tenant", name, TENANT, combine="max") for name in ("budget_spent_usd", "budget_usd")
            )
        },
    ),
    Panel(
        "Store failures",
        "While the store is down, tenants with a budget make no priced calls.",
        "ops",
        {"failed calls": rate("job", "store_errors_total")},
    ),
]

BOARDS = [
    Board("overview", "Overview", {"model": "requests_total"}, OVERVIEW),
    Board("pools", "Pools and workers", {"model": "worker_state"}, POOLS),
    Board("prefixes", "Prefix savings", {"model": "worker_state"}, PREFIXES),
    Board("routes", "Routes", {"route": "route_answers_total"}, ROUTES),
    Board("tenants", "Tenants", {"tenant": "tenant_requests_total"}, TENANTS),
]
