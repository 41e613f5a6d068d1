"""A name that callers use, and the models behind it. A model's own name is a route with one target."""

import asyncio
import logging
import time
from collections.abc import Mapping

from msgspec.structs import replace

from decisiond import metrics
from decisiond.backends.base import Listing, Terms
from decisiond.config.schema import Escalation, RouteConfig, Sample
from decisiond.decisions import Decision, DecisionRequest
from decisiond.errors import CannotTake, Forbidden, GatewayError, InvalidRequest
from decisiond.logs import log_event
from decisiond.routing import policy
from decisiond.routing.target import Target

_SHADOWS_AT_ONCE = 16
_SHADOW_TIMEOUT_S = 30.0


class Route:
    def __init__(self, name: str, config: RouteConfig, targets: Mapping[str, Target], timeout_s: float) -> None:
        self.name = name
        self.metrics = metrics.RequestMetrics(name)
        self.is_model = name in targets
        self.targets = [targets[target] for target in config.targets]
        self._config = config
        self._models = targets
        self._timeout_s = config.timeout_s or timeout_s
        self._shadows: set[asyncio.Task[None]] = set()
        if not self.is_model:
            tried = [*([config.canary.to] if config.canary else []), *config.targets]
            metrics.begin_route(name, tried, escalates=bool(config.escalate), has_shadow=bool(config.shadow))

    @property
    def is_usable(self) -> bool:
        return self.is_usable_for(local_only=False)

    def listing(self) -> Listing:
        listings = [target.backend.listing() for target in self.targets]
        if self.is_model:
            return listings[0]
        media = tuple(dict.fromkeys(kind for listing in listings for kind in listing.media or ()))
        description = self._config.description or f"A route to {', then '.join(self._config.targets)}"
        return Listing(description, max(listing.release_date for listing in listings), media)

    def is_open_to(self, local_only: bool) -> bool:
        return any(_admits(target, local_only) for target in self.targets)

    def is_usable_for(self, local_only: bool) -> bool:
        return any(target.backend.is_usable and _admits(target, local_only) for target in self.targets)

    def answering_models(self, local_only: bool) -> list[str]:
        """Those whose answers a caller may get, so never a shadow."""
        config = self._config
        names = [*config.targets, *(rule.to for rule in (config.canary, config.escalate) if rule)]
        return [name for name in dict.fromkeys(names) if _admits(self._models[name], local_only)]

    async def decide(self, request: DecisionRequest, terms: Terms, local_only: bool) -> Decision:
        deadline, config = time.monotonic() + min(self._timeout_s, terms.seconds), self._config
        canary = self._canary_for(request)
        decision = await self._fall_back(self._in_order(canary, local_only), request, terms, deadline)
        if canary and canary.name == decision.model:
            decision = replace(decision, is_canary=True)
        if config.shadow:
            self._start_shadow(config.shadow, request, terms, local_only, decision)
        if config.escalate and config.escalate.to != decision.model:
            left_s, patience_s = deadline - time.monotonic(), self._models[config.escalate.to].backend.fall_back_after_s
            terms = replace(terms, seconds=min(left_s, patience_s), has_alternative=True, is_rushed=left_s < patience_s)
            return await self._escalate(config.escalate, request, terms, local_only, decision)
        return decision

    def _canary_for(self, request: DecisionRequest) -> Target | None:
        rule = self._config.canary
        return self._models[rule.to] if rule and policy.is_sampled(f"canary {self.name}", request, rule.share) else None

    def _in_order(self, canary: Target | None, local_only: bool) -> list[Target]:
        if not self.is_open_to(local_only):
            raise Forbidden(f"{self.name!r} would send data to another party, and this key is `local_only`")
        targets = list(dict.fromkeys([canary, *self.targets])) if canary else self.targets
        return [target for target in targets if _admits(target, local_only)]

    async def _fall_back(
        self, targets: list[Target], request: DecisionRequest, terms: Terms, deadline: float
    ) -> Decision:
        errors: list[GatewayError] = []
        passed_over: dict[str, str] = {}
        turns, first_turns = list(targets), len(targets)
        # The list grows: a target that was only too slow for comfort gets all the time left if no other answers.
        for index, target in enumerate(turns):
            if index >= first_turns and time.monotonic() >= deadline:
                break
            # A target that is known to be of no use is no reason to give up early on this one.
            later = sum(each.backend.is_usable and each.backend.might_take(request) for each in targets[index + 1 :])
            share_s = policy.attempt_seconds(deadline - time.monotonic(), 1 + later)
            seconds = min(share_s, target.backend.fall_back_after_s) if later else share_s
            is_rushed = seconds == share_s < self._timeout_s / (first_turns + 1)
            try:
                decision = await target.decide(
                    request,
                    replace(
                        terms, seconds=seconds, has_alternative=later > 0 or terms.has_alternative, is_rushed=is_rushed
                    ),
                )
            except GatewayError as error:
                if isinstance(error, InvalidRequest) and not isinstance(error, CannotTake):
                    raise
                # With its traceback, the error would keep this frame and the request until the next collection.
                errors.append(error.with_traceback(None))
                passed_over[target.name] = _reason(error)
                if later and policy.was_impatience(error, target.backend.is_local):
                    turns.append(target)
                if index + 1 < first_turns:
                    metrics.FALLBACKS.labels(self.name, target.name, _reason(error)).inc()
            else:
                if not self.is_model:
                    metrics.ROUTE_ANSWERS.labels(self.name, target.name).inc()
                passed_over.pop(target.name, None)
                return replace(decision, passed_over=passed_over) if passed_over else decision
        try:
            raise policy.most_useful(errors)
        finally:
            errors.clear()

    async def _escalate(
        self, rule: Escalation, request: DecisionRequest, terms: Terms, local_only: bool, first: Decision
    ) -> Decision:
        unsure, target = policy.unsure_questions(request, first, rule.below_confidence), self._models[rule.to]
        if not unsure:
            return first
        try:
            if not _admits(target, local_only):
                raise Forbidden("This key is `local_only`")
            second = await target.decide(request.only(unsure), terms)
        except GatewayError as error:
            metrics.ESCALATIONS.labels(self.name, "failed").inc(len(unsure))
            return replace(first, failed_escalations=dict.fromkeys(unsure, _reason(error)))
        metrics.ESCALATIONS.labels(self.name, "answered").inc(len(unsure))
        return policy.with_escalated(first, unsure, second)

    def _start_shadow(
        self, rule: Sample, request: DecisionRequest, terms: Terms, local_only: bool, served: Decision
    ) -> None:
        target = self._models[rule.to]
        # Spending a tenant's budget on a shadow would change its later replies.
        is_allowed = _admits(target, local_only) and not (terms.purse and target.backend.is_remote)
        if (
            not is_allowed
            or rule.to == served.model
            or not policy.is_sampled(f"shadow {self.name}", request, rule.share)
        ):
            return
        is_loaded = target.backend.is_busy or self._models[served.model].backend.is_busy
        if is_loaded or len(self._shadows) >= _SHADOWS_AT_ONCE:
            metrics.SHADOW_REQUESTS.labels(self.name, "shed").inc()
            return
        task = asyncio.create_task(
            self._shadow(target, request, replace(terms, seconds=_SHADOW_TIMEOUT_S, is_shadow=True), served)
        )
        self._shadows.add(task)
        task.add_done_callback(self._shadows.discard)

    async def _shadow(self, target: Target, request: DecisionRequest, terms: Terms, served: Decision) -> None:
        try:
            agreements = policy.agreements(served, await target.decide(request, terms))
        except Exception as error:
            metrics.SHADOW_REQUESTS.labels(self.name, "failed").inc()
            if not isinstance(error, GatewayError):
                log_event("internal_error", logging.ERROR, error, request_id=request.id)
            return
        metrics.SHADOW_REQUESTS.labels(self.name, "answered").inc()
        metrics.SHADOW_ANSWERS.labels(self.name, "agree").inc(sum(agreements))
        metrics.SHADOW_ANSWERS.labels(self.name, "disagree").inc(len(agreements) - sum(agreements))

    def stop_shadows(self) -> None:
        for task in self._shadows:
            task.cancel()


def _admits(target: Target, local_only: bool) -> bool:
    return target.backend.is_local or not local_only


def _reason(error: GatewayError) -> str:
    return "cannot_take" if isinstance(error, InvalidRequest) else error.error_type
