"""What every HTTP exchange gets: a request id, errors as JSON, and, for a decision, one log line and its metrics."""

import asyncio
import logging
import math
import re
import time
from dataclasses import dataclass, field
from random import randbytes
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from decisiond import metrics
from decisiond.api.error_shapes import ErrorShape, systemone_error
from decisiond.errors import Draining, GatewayError, InvalidRequest, Unauthenticated
from decisiond.logs import log_event

CALLER_LEFT = 499
_ACCEPTABLE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


@dataclass(slots=True)
class Exchange:
    """A handler fills in what it learns."""

    id: str
    started: float
    is_decision: bool = False
    tenant: str | None = None
    route: metrics.RequestMetrics | None = None
    error_shape: ErrorShape = systemone_error
    log_fields: dict[str, Any] = field(default_factory=dict)

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.log_fields[name] = self.log_fields.get(name, 0) + amount


EXCHANGE = web.RequestKey("exchange", Exchange)


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


@web.middleware
async def exchange_middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    offered_id = request.headers.get("X-Request-Id", "")
    request_id = offered_id if offered_id and _ACCEPTABLE_ID.fullmatch(offered_id) else f"req_{randbytes(12).hex()}"
    exchange = request[EXCHANGE] = Exchange(request_id, time.perf_counter())
    try:
        response = await handler(request)
    except GatewayError as error:
        exchange.log_fields["error"] = error.faults[0].code if isinstance(error, InvalidRequest) else error.error_type
        response = _error_response(exchange, error)
    except web.HTTPException as error:
        response = _routing_error_response(error)
    except asyncio.CancelledError, ConnectionResetError:
        _record(exchange, CALLER_LEFT)
        raise
    except Exception as error:
        log_event("internal_error", logging.ERROR, error, request_id=request_id)
        message = f"An internal error occurred; the log has it under {request_id}"
        response = _error_response(exchange, GatewayError(message))
    response.headers["x-typesafe-request-id"] = response.headers["x-request-id"] = request_id
    _record(exchange, response.status)
    return response


def _error_response(exchange: Exchange, error: GatewayError) -> web.Response:
    status, body = exchange.error_shape(error)
    response = json_response(body, status)
    if error.retry_after_s is not None:
        response.headers["Retry-After"] = str(max(1, math.ceil(error.retry_after_s)))
    if isinstance(error, Unauthenticated):
        response.headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, Draining):
        # A balancer picks a replica for each connection, so a retry on this one would only come back here.
        response.force_close()
    return response


def _routing_error_response(error: web.HTTPException) -> web.Response:
    message = f"{error.reason}. Decisions are at POST /v1/systemone, and a TypeSafe base URL must not end in /v1"
    detail = {"error_type": error.reason.lower().replace(" ", "_"), "message": message}
    response = json_response({"detail": detail}, error.status)
    if allowed := error.headers.get("Allow"):
        response.headers["Allow"] = allowed
    return response


def _record(exchange: Exchange, status: int) -> None:
    if not exchange.is_decision:
        return
    seconds = time.perf_counter() - exchange.started
    model = exchange.route.name if exchange.route else metrics.NO_MODEL
    metrics.series(metrics.REQUESTS, model, status).inc()
    if exchange.route and status == web.HTTPOk.status_code:
        exchange.route.total_seconds.observe(seconds)
    fields = {"request_id": exchange.id, "status": status, "model": model, "ms": round(1000 * seconds, 1)}
    if exchange.tenant:
        metrics.series(metrics.TENANT_REQUESTS, exchange.tenant, status).inc()
        fields["tenant"] = exchange.tenant
    level = logging.WARNING if status >= web.HTTPInternalServerError.status_code else logging.INFO
    log_event("request", level, None, **fields, **exchange.log_fields)
