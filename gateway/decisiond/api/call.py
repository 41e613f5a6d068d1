"""One admitted HTTP call. Every dialect decides through it, so all share the routes, limits, accounts and metrics."""

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from decisiond.api.bodies import BodyReader
from decisiond.api.error_shapes import ErrorShape
from decisiond.api.exchange import Exchange
from decisiond.decisions import Decision, DecisionRequest
from decisiond.routing.route import Route
from decisiond.routing.router import Router
from decisiond.tenants.tenant import Tenant

Parsed = TypeVar("Parsed")

_BYPASSES_CACHE = re.compile("no-cache|no-store", re.IGNORECASE)


class Call(Struct, frozen=True):
    http: web.Request
    exchange: Exchange
    tenant: Tenant
    router: Router
    bodies: BodyReader

    async def parse(self, interpret: Callable[[str, str, Any, Mapping[str, bytes]], Parsed]) -> Parsed:
        """`interpret` is given the request's id, the tenant's name, the JSON, and a multipart body's other parts."""
        request_id, tenant = self.exchange.id, self.tenant.name
        return await self.bodies.parse(self.http, lambda fields, parts: interpret(request_id, tenant, fields, parts))

    def route(self, model: str | None) -> Route:
        route = self.router.resolve(model, self.tenant)
        self.exchange.route = route.metrics
        route.metrics.parse_seconds.observe(time.perf_counter() - self.exchange.started)
        return route

    async def decide(self, route: Route, request: DecisionRequest, *, is_bulk: bool = False) -> Decision:
        """One state. A call with many states decides each in this way, and its log line has their sums."""
        if _BYPASSES_CACHE.search(self.http.headers.get("Cache-Control", "")):
            request = replace(request, use_cache=False)
        tenant, exchange = self.tenant, self.exchange
        exchange.count(questions=len(request.questions))
        await tenant.take_allowance(request)
        terms = replace(tenant.terms, is_bulk=True) if is_bulk else tenant.terms
        decision = await route.decide(request, terms, tenant.config.local_only)
        exchange.log_fields["answered_by"] = decision.model
        exchange.count(input_tokens=decision.usage.input_tokens, computed_tokens=decision.usage.computed_tokens)
        return decision


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A dialect, which is a translation at the edge. `body` and `reply` are types for the OpenAPI document."""

    path: str
    summary: str
    body: Any
    reply: Any
    answer: Callable[[Call], Awaitable[object]]
    error_shape: ErrorShape
