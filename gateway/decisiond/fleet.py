"""Moves the gateway from one configuration to the next. Start-up is the move from none."""

import asyncio
from collections.abc import Iterable

from decisiond.backends.hosted.backend import HostedModel
from decisiond.backends.pool.local import LocalModel
from decisiond.backends.pool.residency import Residency, check_budget
from decisiond.backends.relay.backend import RelayedModel
from decisiond.backends.remote import RemoteModel
from decisiond.blueprint import Blueprint
from decisiond.config.schema import HostedConfig
from decisiond.deployment import Deployment, Model
from decisiond.errors import StartupError
from decisiond.routing.cache import AnswerCache
from decisiond.tenants.keys import Keys
from decisiond.tenants.store import Store

_FIXED_AT_START = ("host", "port", "log_format", "store")


class Fleet:
    def __init__(self, blueprint: Blueprint) -> None:
        self.residency = Residency()
        self.store = Store(blueprint.config.store, blueprint.store_password)
        self._retiring: list[Deployment] = []
        self._models: set[Model] = set()
        self._chores: set[asyncio.Task[None]] = set()
        self.current, self.blueprint = self._assemble(blueprint, None), blueprint
        self.residency.budget = blueprint.memory_budget

    async def start(self) -> None:
        await _proven(self.current.models.values())

    async def move_to(self, blueprint: Blueprint) -> None:
        """Raises StartupError, with nothing changed, if a new model does not pass its probe."""
        old = self.current
        for name in _FIXED_AT_START:
            if getattr(blueprint.config, name) != getattr(old.config, name):
                raise StartupError(f"`{name}` cannot change while the gateway runs; restart it")
        try:
            new = self._assemble(blueprint, old)
            await _proven(model for model in new.models.values() if model not in old.models.values())
        except BaseException:
            await self._close_unused()
            raise
        self.current, self.blueprint, self.residency.budget = new, blueprint, blueprint.memory_budget
        self._retiring.append(old)
        chore = asyncio.create_task(self._retire(old, list(self._models)))
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)

    async def drain(self) -> None:
        for deployment in [*self._retiring, self.current]:
            await deployment.is_idle.wait()

    async def close(self) -> None:
        for deployment in [*self._retiring, self.current]:
            _stop_shadows(deployment)
        await self._close(self._models)
        await self.store.close()

    def _assemble(self, blueprint: Blueprint, old: Deployment | None) -> Deployment:
        config = blueprint.config
        models = {name: self._model(name, blueprint, old.models.get(name) if old else None) for name in config.models}
        local = [model for model in models.values() if isinstance(model, LocalModel)]
        check_budget(local, blueprint.memory_budget)
        cache = old.cache if old and old.cache.config == config.answer_cache else AnswerCache(config.answer_cache)
        deployment = Deployment(config, Keys(blueprint.tenant_keys, blueprint.metrics_key), models, cache, self.store)
        self.residency.models.update(local)
        self.residency.wake()
        return deployment

    def _model(self, name: str, blueprint: Blueprint, old: Model | None) -> Model:
        config, key = blueprint.config.models[name], blueprint.provider_keys.get(name)
        model: Model
        if isinstance(config, HostedConfig):
            is_unchanged = isinstance(old, RemoteModel) and (old.config, old.key) == (config, key)
            kind = RelayedModel if config.provider == "decisiond" else HostedModel
            model = old if old and is_unchanged else kind(name, config, key)
        elif isinstance(old, LocalModel) and (old.config, old.pool.files_stamp) == (
            config,
            blueprint.files[name].stamp(),
        ):
            model = old
        else:
            files, size = blueprint.files[name], blueprint.sizes[name]
            model = LocalModel(name, config, files, size, blueprint.launches(name), self.residency.wake)
            # A name that is answering is not given up for one that may not load.
            model.must_prove_itself |= old is not None
        self._models.add(model)
        return model

    async def _retire(self, old: Deployment, candidates: list[Model]) -> None:
        await old.is_idle.wait()
        _stop_shadows(old)
        self._retiring.remove(old)
        await self._close_unused(candidates)

    async def _close_unused(self, candidates: Iterable[Model] | None = None) -> None:
        """A later reload may be trying its models meanwhile, so a retirement looks only at those from before it."""
        in_use = {model for deployment in [*self._retiring, self.current] for model in deployment.models.values()}
        await self._close((self._models if candidates is None else self._models.intersection(candidates)) - in_use)

    async def _close(self, models: set[Model]) -> None:
        closing = list(models)
        await self.residency.remove(model for model in closing if isinstance(model, LocalModel))
        await asyncio.gather(*(model.close() for model in closing if isinstance(model, RemoteModel)))
        self._models.difference_update(closing)


async def _proven(models: Iterable[Model]) -> None:
    trials = [
        asyncio.shield(model.proven) for model in models if isinstance(model, LocalModel) and model.must_prove_itself
    ]
    for trial in asyncio.as_completed(trials):
        if error := await trial:
            raise error


def _stop_shadows(deployment: Deployment) -> None:
    for route in deployment.router.routes.values():
        route.stop_shadows()
