"""Mistakes that show only when one part of a valid configuration is held against another. No I/O."""

from collections.abc import Iterator

from decisiond.config.document import Location
from decisiond.config.providers import rules_of
from decisiond.config.schema import Config, HostedConfig, ModelConfig, RouteConfig, TenantConfig

Found = Iterator[tuple[Location, str]]

# By provider, for servers that may be the operator's own.
_REQUIRED = {"systemone": ("base_url",), "decisiond": ("base_url", "api_key_env")}


def inconsistencies(config: Config) -> Found:
    for name, model in config.hosted_models.items():
        yield from _hosted(("models", name), model)
    for name, route in config.routes.items():
        if name in config.models:
            yield ("routes", name), "a model has this name too; rename one"
        yield from _route(("routes", name), route, config)
    for name, tenant in config.tenants.items():
        yield from _tenant(("tenants", name), tenant, config)
    if config.store.url and config.store.file:
        yield ("store", "file"), "unused beside a url; remove one"


def _hosted(location: Location, model: HostedConfig) -> Found:
    for key in _REQUIRED.get(model.provider, ("model", "api_key_env")):
        if getattr(model, key) is None:
            yield location, f"{key!r} is missing, and {model.provider} needs it; add it"
    if model.local and model.provider not in _REQUIRED:
        yield (*location, "local"), f"{model.provider} is not your own server; remove this, or use provider systemone"


def _route(location: Location, route: RouteConfig, config: Config) -> Found:
    named: list[tuple[Location, str]] = [(("targets", index), target) for index, target in enumerate(route.targets)]
    named += [((key, "to"), part.to) for key in ("escalate", "canary", "shadow") if (part := getattr(route, key))]
    for path, model in named:
        if model not in config.models:
            yield (*location, *path), f"names no model; write one of {', '.join(config.models)}"
    if len(set(route.targets)) < len(route.targets):
        yield (*location, "targets"), "a target is repeated; name each once"
    shadow = config.models.get(route.shadow.to) if route.shadow else None
    if isinstance(shadow, ModelConfig) and shadow.load == "on_demand":
        yield (*location, "shadow", "to"), "loading a shadow could evict a model that serves; give it `load: at_start`"


def _tenant(location: Location, tenant: TenantConfig, config: Config) -> Found:
    names = [*config.models, *config.routes]
    for index, name in enumerate(tenant.models or ()):
        if name not in names:
            yield (*location, "models", index), f"names no model or route; write one of {', '.join(names)}"
    if tenant.front and (tenant.budget or tenant.requests_per_minute or tenant.tokens_per_minute):
        yield (*location, "front"), "a front applies its own tenants' limits, so those here would not hold; remove them"
    if tenant.budget and not tenant.local_only:
        allowed = names if tenant.models is None else tenant.models
        reached = {
            model for name in allowed for model in (config.routes[name].models if name in config.routes else [name])
        }
        for name, model in config.hosted_models.items():
            if name in reached and not model.is_own and rules_of(model).usd_per_million_tokens is None:
                yield (*location, "budget"), f"the price of {name} is unknown; give that model `usd_per_million_tokens`"
