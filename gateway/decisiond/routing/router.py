"""Finds the route for a name, among those that a tenant may call."""

from collections.abc import Mapping

from decisiond.backends.base import Backend
from decisiond.config.schema import Config, RouteConfig
from decisiond.errors import Forbidden, InvalidRequest
from decisiond.routing.cache import AnswerCache
from decisiond.routing.route import Route
from decisiond.routing.target import Target
from decisiond.tenants.tenant import Tenant

# What the official SDKs send when no model is named.
DEFAULT_ALIAS = "jev-latest"

_NAME_CHARACTERS_SHOWN = 100


class Router:
    def __init__(self, config: Config, backends: Mapping[str, Backend], cache: AnswerCache) -> None:
        targets = {name: Target(backend, cache) for name, backend in backends.items()}
        rules = {name: RouteConfig(targets=[name]) for name in backends} | config.routes
        self.routes = {name: Route(name, rule, targets, config.request_timeout_s) for name, rule in rules.items()}
        self.default = config.default or (next(iter(backends)) if len(rules) == 1 else None)

    def open_to(self, tenant: Tenant) -> list[Route]:
        return [
            each
            for each in self.routes.values()
            if tenant.may_call(each.name) and each.is_open_to(tenant.config.local_only)
        ]

    def resolve(self, name: str | None, tenant: Tenant) -> Route:
        wants_default = name is None or (name == DEFAULT_ALIAS and name not in self.routes)
        route = self.routes.get((self.default if wants_default else name) or "")
        if route and tenant.may_call(route.name):
            return route
        remedy = f"name one of: {', '.join(each.name for each in self.open_to(tenant))}"
        if route:
            raise Forbidden(f"This key may not use {route.name!r}; {remedy}")
        problem = (
            "There is no default model"
            if wants_default
            else f"There is no model {str(name)[:_NAME_CHARACTERS_SHOWN]!r}"
        )
        raise InvalidRequest.at(("model",), f"{problem}; {remedy}", "unknown_model")
