"""The least that a gateway can do on our libraries: parse, validate, forward, parse, reply.

python -m benchmarks.minimal_proxy PORT UPSTREAM_URL
"""

import sys
from typing import Annotated, Any, Literal

import aiohttp
import jiter
import msgspec
import uvloop
from aiohttp import web
from pydantic import BaseModel, Field


class Question(BaseModel):
    type: Literal["noul", "choice", "score"]
    instructions: Any = None
    criteria: dict[str, Any] | list[Any] | None = None


class Body(BaseModel):
    model: str | None = None
    state: Any
    questions: Annotated[dict[str, Question], Field(min_length=1)]


async def application(upstream: str) -> web.Application:
    session = aiohttp.ClientSession(headers={"Content-Type": "application/json"})

    async def forward(request: web.Request) -> web.Response:
        fields = jiter.from_json(await request.read())
        Body.model_validate(fields)
        async with session.post(f"{upstream}/v1/systemone", data=msgspec.json.encode(fields)) as response:
            reply = msgspec.json.decode(await response.read())
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/systemone", forward)
    return app


if __name__ == "__main__":
    port, loop = int(sys.argv[1]), uvloop.new_event_loop()
    web.run_app(application(sys.argv[2]), host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)
