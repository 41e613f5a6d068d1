"""Calls a provider, within its breaker and the tenant's budget."""

import asyncio
import time
from http import HTTPStatus

import aiohttp
from yarl import URL

from decisiond import metrics
from decisiond.backends.base import Terms
from decisiond.backends.hosted.replies import Declined, Malformed, Outcome, classify, hold_s, read_reply
from decisiond.backends.hosted.requests import Call, calls_for, refusal_of
from decisiond.backends.remote import RemoteModel
from decisiond.config.schema import HostedConfig
from decisiond.decisions import FORCED_ANSWER, Decision, DecisionRequest, Usage
from decisiond.errors import CannotTake, GatewayError, Overloaded, UpstreamFault
from decisiond.limits import MAX_BODY_BYTES
from decisiond_worker.protocol.types import Answer

_OK = HTTPStatus.OK.value
_CALLS_AT_ONCE = 512
_OFF_LOOP_BYTES = 256 * 1024
_QUOTED_CHARACTERS = 300
_ADVICE = {
    Outcome.BLOCKED: "was turned away by something in front of its provider",
    Outcome.BAD_KEY: "has a key that its provider does not accept; tell the operator",
    Outcome.NO_CREDIT: "is out of credit with its provider; tell the operator",
    Outcome.OUTAGE: "could not be reached, or its provider failed",
    Outcome.MALFORMED: "gave a reply that cannot be trusted",
}

Answered = tuple[list[Answer], Usage]


class _Failure(Exception):
    def __init__(self, outcome: Outcome, detail: str = "", *, is_unbilled: bool = False) -> None:
        self.outcome, self.detail = outcome, detail
        self.is_unbilled = is_unbilled
        """Without an error status or a refused connection, the provider may have done and billed the work."""


class HostedModel(RemoteModel):
    def __init__(self, name: str, config: HostedConfig, key: str | None) -> None:
        super().__init__(name, config, key, "application/json")
        self._url = URL(f"{self._rules.base_url}/v1/systemone")
        price = self._rules.usd_per_million_tokens
        self._usd_per_token = None if price is None else price / 1e6
        self._calls = 0
        self._largest_cost = 0.0

    @property
    def is_busy(self) -> bool:
        return self._calls > _CALLS_AT_ONCE // 2

    def might_take(self, request: DecisionRequest) -> bool:
        return refusal_of(self.config, self._rules, request) is None

    async def decide(self, request: DecisionRequest, terms: Terms) -> Decision:
        # Providers want two options or more.
        asked = [index for index, question in enumerate(request.questions) if len(question.keys) != 1]
        arguments = self.name, self.config, self._rules, request.only(asked)
        calls = (
            calls_for(*arguments) if request.size < _OFF_LOOP_BYTES else await asyncio.to_thread(calls_for, *arguments)
        )
        results = await self._within_budget(calls, terms)
        answers, usage = results[0]
        for more_answers, more_usage in results[1:]:
            answers, usage = answers + more_answers, usage + more_usage
        if len(asked) < len(request.questions):
            by_index = dict(zip(asked, answers, strict=True))
            answers = [by_index.get(index, FORCED_ANSWER) for index in range(len(request.questions))]
        return Decision(self.name, answers, usage)

    def _check_available(self) -> None:
        self._check_breaker()
        if self._calls >= _CALLS_AT_ONCE:
            raise Overloaded(f"Model {self.name!r} has too many calls in flight; try again shortly", 1)

    def _most_usd(self, call: Call) -> float:
        # A server with no price may report costs all the same, as a gateway with a hosted fallback does.
        return self._largest_cost if self._usd_per_token is None else call.most_tokens * self._usd_per_token

    async def _within_budget(self, calls: list[Call], terms: Terms) -> list[Answered]:
        """The most that they can cost is set aside first, so that requests at the same time cannot overrun a budget."""
        reservation = None
        if terms.purse:
            self._check_available()
            reservation = await terms.purse.reserve(sum(map(self._most_usd, calls)))
        bills: dict[Call, float] = {}
        try:
            self._check_available()
            return await self._within_breaker(calls, terms, bills)
        finally:
            if spent := sum(bills.values()):
                metrics.series(metrics.SPEND, self.name, calls[0].request.tenant).inc(spent)
            if reservation:
                await reservation.settle(spent)

    async def _within_breaker(self, calls: list[Call], terms: Terms, bills: dict[Call, float]) -> list[Answered]:
        is_trial, outcome = self.breaker.begin(), None
        self._calls += 1
        try:
            async with asyncio.timeout(min(terms.seconds, self.config.timeout_s)):
                results = [await self._billed(calls[0], bills)] if len(calls) == 1 else await self._all(calls, bills)
            outcome = Outcome.OK
            return results
        except TimeoutError:
            outcome = Outcome.TIMEOUT
            raise
        except _Failure as failure:
            outcome = failure.outcome
            raise self._as_error(failure) from None
        finally:
            self._calls -= 1
            # Time that other targets used up is not this one's fault.
            was_rushed = outcome is Outcome.TIMEOUT and terms.is_rushed and terms.seconds < self.config.timeout_s
            self._record(is_trial, None if was_rushed else outcome, calls[0].request.id)

    async def _all(self, calls: list[Call], bills: dict[Call, float]) -> list[Answered]:
        # When one part fails the others are left to finish, so that what they cost is known.
        results = await asyncio.gather(*(self._billed(call, bills) for call in calls), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return [result for result in results if not isinstance(result, BaseException)]

    async def _billed(self, call: Call, bills: dict[Call, float]) -> Answered:
        bills[call] = self._most_usd(call)
        try:
            answers, usage = await self._post(call)
        except _Failure as failure:
            if failure.is_unbilled:
                del bills[call]
            raise
        bills[call] = usage.cost or 0
        self._largest_cost = max(self._largest_cost, bills[call])
        return answers, usage

    async def _post(self, call: Call) -> Answered:
        headers = {"X-Request-Id": call.request.id, **call.headers}
        try:
            # A redirect would take the data, and perhaps the key, to a host that the configuration does not name.
            async with self._session.post(
                self._url, data=call.body, headers=headers, allow_redirects=False
            ) as response:
                body = b""
                while not response.content.at_eof():
                    body += await response.content.readany()
                    if len(body) > MAX_BODY_BYTES:
                        raise _Failure(Outcome.MALFORMED, "it is too large")
        except (aiohttp.ClientError, OSError) as error:
            raise _Failure(Outcome.OUTAGE, is_unbilled=isinstance(error, aiohttp.ClientConnectorError)) from None
        outcome, message = (Outcome.OK, "") if response.status == _OK else classify(response.status, body)
        self.breaker.hold(hold_s(response.headers, outcome is Outcome.OVERLOADED), time.monotonic())
        if outcome is not Outcome.OK:
            raise _Failure(outcome, message, is_unbilled=True)
        try:
            return read_reply(body, call.request, self._usd_per_token)
        except Malformed as error:
            raise _Failure(Outcome.MALFORMED, str(error)) from None
        except Declined:
            raise _Failure(Outcome.REFUSED, "it declined to answer") from None

    def _as_error(self, failure: _Failure) -> GatewayError:
        if failure.outcome is Outcome.REFUSED:
            quoted = (failure.detail.replace(self.key, "[key]") if self.key else failure.detail)[:_QUOTED_CHARACTERS]
            return CannotTake.at(
                (), f"Model {self.name!r} refused the request: {quoted or 'no reason given'}", "upstream_refused"
            )
        if failure.outcome is Outcome.OVERLOADED:
            return Overloaded(
                f"Model {self.name!r} is overloaded; try again shortly", self.breaker.wait_s(time.monotonic())
            )
        detail = f": {failure.detail}" if failure.detail else ""
        return UpstreamFault(f"upstream_{failure.outcome}", f"Model {self.name!r} {_ADVICE[failure.outcome]}{detail}")
