"""What one configuration serves. A request keeps the deployment that it arrived under, so a reload drops none."""

import asyncio
from collections.abc import Mapping

from decisiond.backends.pool.local import LocalModel
from decisiond.backends.remote import RemoteModel
from decisiond.config.schema import Config
from decisiond.routing.cache import AnswerCache
from decisiond.routing.router import Router
from decisiond.tenants.keys import Keys
from decisiond.tenants.store import Store
from decisiond.tenants.tenant import Tenant, make_tenants

Model = LocalModel | RemoteModel


class Deployment:
    def __init__(
        self, config: Config, keys: Keys, models: Mapping[str, Model], cache: AnswerCache, store: Store
    ) -> None:
        self.config, self.models, self.cache = config, models, cache
        self.router = Router(config, models, cache)
        self.keys = keys
        self.tenants = make_tenants(self.keys.names, config.tenants, store)
        self._requests = 0
        self.is_idle = asyncio.Event()
        self.is_idle.set()

    def tenant(self, authorization: str | None) -> Tenant:
        return self.tenants[self.keys.tenant(authorization)]

    def __enter__(self) -> None:
        """While a request is being served."""
        self._requests += 1
        self.is_idle.clear()

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        if not self._requests:
            self.is_idle.set()
