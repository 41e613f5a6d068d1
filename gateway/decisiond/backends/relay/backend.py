"""A model that other decisiond gateways hold, behind a proxy that picks one of them."""

import asyncio
import time
from http import HTTPStatus
from urllib.parse import quote

import aiohttp
import msgspec
from msgspec.structs import replace
from yarl import URL

from decisiond.backends.base import Terms
from decisiond.backends.hosted.replies import Outcome
from decisiond.backends.relay.messages import PATH, PREFIX_HEADER, TENANT_HEADER, Asked, Refusal
from decisiond.backends.relay.prefix import prefix_key
from decisiond.backends.remote import RemoteModel
from decisiond.config.schema import HostedConfig
from decisiond.decisions import Decision, DecisionRequest
from decisiond.errors import BodyTooLarge, CannotTake, Unavailable, UpstreamFault
from decisiond.limits import MAX_BODY_BYTES, MIB

# Before each attempt. A pod that is gone or draining has usually left the proxy's list by the last.
_PAUSES_S = (0.0, 0.0, 0.1, 0.5)
_OFF_LOOP_BYTES = 256 * 1024


class _Unreached(Exception):
    """No backend took the request. Asking again costs nothing but time."""


class RelayedModel(RemoteModel):
    def __init__(self, name: str, config: HostedConfig, key: str | None) -> None:
        super().__init__(name, config, key, "application/msgpack")
        self._url = URL(f"{self._rules.base_url}{PATH}")

    @property
    def is_busy(self) -> bool:
        """The backends run a shadow only when nothing else waits."""
        return False

    def might_take(self, request: DecisionRequest) -> bool:
        return not request.refusal_by_own_model(self.name)

    async def decide(self, request: DecisionRequest, terms: Terms) -> Decision:
        if refusal := request.refusal_by_own_model(self.name):
            raise refusal
        self._check_breaker()
        # A busy backend, or one tenant's full queue, is no reason to turn every tenant away.
        is_trial, outcome = self.breaker.begin(), None
        try:
            async with asyncio.timeout(terms.seconds):
                decision = await self._attempts(request, terms)
            outcome = Outcome.OK
            return replace(decision, model=self.name)
        except _Unreached:
            outcome = Outcome.OUTAGE
            raise Unavailable(f"No backend of model {self.name!r} is ready; try again shortly", 1) from None
        except UpstreamFault:
            outcome = Outcome.MALFORMED
            raise
        except CannotTake:
            outcome = Outcome.OK
            raise
        finally:
            self._record(is_trial, outcome, request.id)

    async def _attempts(self, request: DecisionRequest, terms: Terms) -> Decision:
        deadline, is_large = time.monotonic() + terms.seconds, len(request.state) > _OFF_LOOP_BYTES
        key = await asyncio.to_thread(prefix_key, request) if is_large else prefix_key(request)
        for attempt, pause_s in enumerate(_PAUSES_S):
            if pause_s:
                await asyncio.sleep(pause_s)
            asked = Asked(
                model=self.config.model or self.name,
                request=request,
                seconds=max(deadline - time.monotonic(), 0),
                weight=terms.weight,
                queue_share=terms.queue_share,
                is_contended=terms.is_contended,
                is_bulk=terms.is_bulk,
                is_shadow=terms.is_shadow,
                has_alternative=terms.has_alternative,
            )
            # Another key leads to another backend, and to the same one for the conversation's next turn.
            if decision := await self._post(asked, f"{key}-{attempt}" if attempt else key):
                return decision
        raise _Unreached

    async def _post(self, asked: Asked, prefix: str) -> Decision | None:
        request, data = asked.request, msgspec.msgpack.encode(asked)
        # It can be larger than the caller's body, and a backend's refusal would count against the breaker.
        if len(data) > MAX_BODY_BYTES:
            raise BodyTooLarge(f"The request is over {MAX_BODY_BYTES // MIB} MiB on its way to a backend; send less")
        headers = {"X-Request-Id": request.id, TENANT_HEADER: quote(request.tenant), PREFIX_HEADER: prefix}
        try:
            async with self._session.post(self._url, data=data, headers=headers, allow_redirects=False) as response:
                body = await response.read()
        except aiohttp.ClientError, OSError:
            return None
        if response.status == HTTPStatus.OK:
            return self._checked(body, request)
        try:
            refusal = msgspec.json.decode(body, type=Refusal)
        except msgspec.DecodeError:
            if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                return None
            raise self._fault(f"HTTP status {response.status}") from None
        if isinstance(error := refusal.as_error(), Unavailable):
            return None
        raise error or self._fault(refusal.message)

    def _checked(self, body: bytes, request: DecisionRequest) -> Decision:
        try:
            decision = msgspec.json.decode(body, type=Decision)
        except msgspec.DecodeError:
            raise self._fault("its reply is not a decision") from None
        if [len(each.probabilities) for each in decision.answers] != [len(each.keys) for each in request.questions]:
            raise self._fault("its answers are to other questions")
        return decision

    def _fault(self, detail: str) -> UpstreamFault:
        message = f"The backends of model {self.name!r} do not work with this gateway ({detail}); tell the operator"
        return UpstreamFault(f"upstream_{Outcome.MALFORMED}", message)
