"""A backend's side of the hop: a front asks in the name of one of its tenants."""

from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from decisiond.api.call import Call, Endpoint
from decisiond.backends.base import Terms
from decisiond.backends.relay.messages import PATH, TENANT_HEADER, Asked, refusal_body
from decisiond.decisions import Decision
from decisiond.errors import Forbidden, InvalidRequest

_decode = msgspec.msgpack.Decoder(Asked).decode


async def answer(call: Call) -> object:
    if not call.tenant.config.front:
        raise Forbidden("Only a key with `front: true` may ask in another tenant's name")
    name = unquote(call.http.headers.get(TENANT_HEADER, ""))
    if not (name and name.isprintable()):
        raise InvalidRequest.at((), f"{TENANT_HEADER} must name a tenant", "relay_invalid")
    asked = await call.bodies.decode(call.http, _read)
    terms = Terms(
        seconds=asked.seconds,
        weight=asked.weight,
        queue_share=asked.queue_share,
        is_contended=asked.is_contended or call.tenant.terms.is_contended,
        is_bulk=asked.is_bulk,
        is_shadow=asked.is_shadow,
        has_alternative=asked.has_alternative,
    )
    route, call.exchange.tenant = call.route(asked.model), name
    on_behalf = replace(call, tenant=call.tenant.on_behalf_of(name, terms))
    return await on_behalf.decide(route, replace(asked.request, id=call.exchange.id, tenant=name))


def _read(body: bytes) -> Asked:
    try:
        asked = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"This is no request of a front of this release ({type(error).__name__}); upgrade the backends"
        raise InvalidRequest.at((), message, "relay_invalid") from None
    request = asked.request
    if not (0 < len(request.questions) == len(request.question_ids) and asked.weight > 0 and asked.seconds >= 0):
        raise InvalidRequest.at((), "The request has no questions, no weight or no deadline", "relay_invalid")
    return asked


ENDPOINT = Endpoint(PATH, "Decide for a front gateway", Asked, Decision, answer, refusal_body)
