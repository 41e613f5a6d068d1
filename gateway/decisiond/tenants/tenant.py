"""One caller's allowances."""

from collections.abc import Mapping
from dataclasses import dataclass

from decisiond import metrics
from decisiond.backends.base import Terms
from decisiond.config.schema import TenantConfig
from decisiond.decisions import BYTES_PER_TOKEN, MEDIA_TOKENS, DecisionRequest
from decisiond.errors import RateLimited
from decisiond.tenants.budget import BudgetPurse
from decisiond.tenants.store import Store

_UNLIMITED = TenantConfig(api_key_env="UNUSED")
_FRONTS_TENANT = TenantConfig(api_key_env="UNUSED", local_only=True)


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    config: TenantConfig
    terms: Terms
    store: Store

    def may_call(self, name: str) -> bool:
        return self.config.models is None or name in self.config.models

    def on_behalf_of(self, name: str, terms: Terms) -> Tenant:
        """A front's tenant. The front has applied its limits, and has chosen this gateway as one that keeps data in."""
        return Tenant(name, _FRONTS_TENANT, terms, self.store)

    async def take_allowance(self, request: DecisionRequest) -> None:
        if limit := self.config.requests_per_minute:
            await self._take("requests", 1, limit)
        if limit := self.config.tokens_per_minute:
            forms = [question.output_schema for question in request.questions if question.output_schema]
            generated = sum(form.generated_field.max_tokens for form in forms if form.generated_field)
            read = request.text_size // BYTES_PER_TOKEN + MEDIA_TOKENS * len(request.all_media)
            await self._take("tokens", read + generated + 1, limit)

    async def _take(self, what: str, amount: int, per_minute: int) -> None:
        if not await self.store.take(self.name, what, amount, per_minute):
            message = f"The limit of {per_minute} {what} a minute is reached; slow down"
            raise RateLimited(message, retry_after_s=60 * min(amount / per_minute, 1))


def make_tenants(names: list[str], configs: Mapping[str, TenantConfig], store: Store) -> dict[str, Tenant]:
    """A name with no configuration has no limits."""
    chosen = {name: configs.get(name, _UNLIMITED) for name in names}
    total_weight = sum(config.weight for config in chosen.values())
    tenants = {}
    for name, config in chosen.items():
        metrics.begin_tenant(name)
        if config.budget:
            store.open_ledger()
        terms = Terms(
            weight=config.weight,
            queue_share=config.weight / total_weight,
            is_contended=len(chosen) > 1,
            purse=BudgetPurse(store, name, config.budget) if config.budget else None,
        )
        tenants[name] = Tenant(name, config, terms, store)
    return tenants
