"""The endpoints."""

import asyncio
from collections.abc import Callable
from functools import cache, partial

import prometheus_client
from aiohttp import web

from decisiond import metrics
from decisiond.api import openapi, playground, relay, status, systemone
from decisiond.api.bodies import BodyReader
from decisiond.api.call import Call, Endpoint
from decisiond.api.endpoints import ENDPOINTS
from decisiond.api.exchange import EXCHANGE, exchange_middleware, json_response
from decisiond.deployment import Deployment
from decisiond.errors import Draining, Unavailable
from decisiond.tenants.tenant import Tenant


@cache
def _openapi_document() -> object:
    return openapi.document(ENDPOINTS)


class Api:
    def __init__(self, current: Callable[[], Deployment]) -> None:
        self._current = current
        self._bodies = BodyReader()
        self.is_draining = False
        self.has_started = False
        """Every model that loads at the start has passed its first probe."""

    def application(self) -> web.Application:
        # aiohttp would go on expanding a body that has been refused, on the event loop.
        application = web.Application(middlewares=[exchange_middleware], handler_args={"auto_decompress": False})
        application.add_routes(
            [
                *(
                    web.post(endpoint.path, partial(self._decide, endpoint))
                    for endpoint in (*ENDPOINTS, relay.ENDPOINT)
                ),
                web.get("/v1/models", self._models),
                web.get("/v1/status", self._status),
                web.get("/openapi.json", self._openapi),
                web.get("/livez", self._livez),
                web.get("/readyz", self._readyz),
                web.get("/health", self._readyz),
                web.get("/metrics", self._metrics),
                *playground.routes(),
            ]
        )
        return application

    async def _decide(self, endpoint: Endpoint, http: web.Request) -> web.Response:
        exchange, deployment = http[EXCHANGE], self._current()
        exchange.is_decision, exchange.error_shape = True, endpoint.error_shape
        tenant = self._tenant(http)
        exchange.tenant = tenant.name
        if self.is_draining:
            raise Draining("The gateway is shutting down; try again", 1)
        with deployment:
            return json_response(await endpoint.answer(Call(http, exchange, tenant, deployment.router, self._bodies)))

    async def _models(self, http: web.Request) -> web.Response:
        router = self._current().router
        routes = router.open_to(self._tenant(http))
        return json_response({"models": [systemone.model_entry(each, each.name == router.default) for each in routes]})

    async def _status(self, http: web.Request) -> web.Response:
        return json_response(status.status_for(self._current(), self._tenant(http)))

    async def _openapi(self, http: web.Request) -> web.Response:
        return json_response(_openapi_document())

    async def _livez(self, http: web.Request) -> web.Response:
        return json_response({"status": "alive"})

    async def _readyz(self, http: web.Request) -> web.Response:
        if self.is_draining:
            state = "draining"
        elif not self.has_started:
            state = "starting"
        elif not any(backend.is_usable for backend in self._current().models.values()):
            state = "no_usable_model"
        else:
            return json_response({"status": "ready"})
        return json_response({"status": state}, Unavailable.status)

    async def _metrics(self, http: web.Request) -> web.Response:
        self._current().keys.check_for_metrics(http.headers.get("Authorization"))
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_PLAIN_0_0_4}
        # With hundreds of models, writing the text would hold requests up for a fifth of a second.
        body = await asyncio.to_thread(prometheus_client.generate_latest, metrics.Snapshot())
        return web.Response(body=body, headers=headers)

    def _tenant(self, http: web.Request) -> Tenant:
        return self._current().tenant(http.headers.get("Authorization"))
