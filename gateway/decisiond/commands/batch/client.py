"""Settles rows by asking a gateway, and waits out the failures that pass."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec

from decisiond.commands.batch.rows import Row
from decisiond.commands.failures import Blame, Failure, pause_s
from decisiond.config.keys import KEY_VARIABLE
from decisiond.errors import StartupError

# Failures that each came straight after the model had answered a harmless state.
_STRIKES_TO_BLAME_A_ROW = 4
_HARMLESS_STATE = b'"Hello"'


class _Reply(msgspec.Struct):
    results: list[dict[str, Any]]
    x_fingerprint: str


class Client:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        shared_fields: Mapping[str, object],
        patience_s: float,
        tell: Callable[[str], None],
    ) -> None:
        self._session, self._url, self._shared_fields = session, url, shared_fields
        self._patience_s, self._tell = patience_s, tell
        self._fingerprint = ""
        self._failing_since: float | None = None
        self._told: set[int] = set()
        self.has_answered = False
        """Some state has been answered, so the questions suit the model."""

    async def connect(self) -> str:
        """Checks the key, the model and the questions at no cost, and gives the model's fingerprint."""
        reply = await self._post([])
        if isinstance(reply, Failure):
            raise _stop(reply)
        self._fingerprint = reply.x_fingerprint
        return reply.x_fingerprint

    async def settle(self, rows: Sequence[Row]) -> None:
        """Raises StartupError if the run must stop. The rows that were settled by then stay so."""
        strikes, fruitless_tries = Counter[int](), 0
        while asked := [row for row in rows if not row.is_settled]:
            # Before the rows, so that a breaker which they opened is not tried with them again.
            was_model_well = any(row.number in strikes for row in asked) and await self._is_model_well()
            reply = await self._post([row.state for row in asked])
            if not isinstance(reply, Failure):
                await self._require_suitable_questions(reply)
                failures = self._take(reply, asked, strikes, was_model_well)
            elif reply.is_about_the_body:
                return await self._settle_apart(asked, reply)
            else:
                failures = [reply]
            if stop := next((each for each in failures if each.blame in (Blame.RUN, Blame.ROW)), None):
                raise _stop(stop)
            if any(row.is_settled for row in asked):
                self._failing_since, fruitless_tries = None, 0
            if failures:
                await self._wait_out(failures[0], fruitless_tries)
                fruitless_tries += 1
        return None

    async def _settle_apart(self, rows: Sequence[Row], failure: Failure) -> None:
        if len(rows) == 1:
            rows[0].error = failure.message
        else:
            await self.settle(rows[: len(rows) // 2])
            await self.settle(rows[len(rows) // 2 :])

    def _take(self, reply: _Reply, rows: Sequence[Row], strikes: Counter[int], was_model_well: bool) -> list[Failure]:
        """Gives the failures of the rows that stay unsettled."""
        if reply.x_fingerprint != self._fingerprint:
            raise StartupError("the gateway's model changed during the run; put it back to go on")
        failed: list[tuple[Row, Failure]] = []
        for row, result in zip(rows, reply.results, strict=True):
            if "answers" in result:
                row.response, self.has_answered = result, True
            else:
                failed.append((row, Failure.of(result["status"], result, result.get("retry_after_s", 0.0))))
        if not self.has_answered and all(failure.fields == {"questions"} for _, failure in failed):
            raise _stop(failed[0][1])
        for row, failure in failed:
            if failure.blame is Blame.ROW_OR_MODEL:
                strikes[row.number] += 1 if was_model_well else 0
            if failure.blame is Blame.ROW or strikes[row.number] >= _STRIKES_TO_BLAME_A_ROW:
                row.error = failure.message
        return [failure for row, failure in failed if not row.is_settled]

    async def _require_suitable_questions(self, reply: _Reply) -> None:
        """A provider's refusal names no field, so a harmless state shows whether the rows are the cause."""
        if self.has_answered or any(
            result.get("status") != HTTPStatus.UNPROCESSABLE_ENTITY for result in reply.results
        ):
            return
        harmless = await self._harmless_result()
        self.has_answered |= "answers" in harmless
        if harmless == reply.results[0]:
            raise _stop(Failure.of(harmless["status"], harmless))

    async def _is_model_well(self) -> bool:
        return "answers" in await self._harmless_result()

    async def _harmless_result(self) -> dict[str, Any]:
        reply = await self._post([_HARMLESS_STATE], {"Cache-Control": "no-cache"})
        return reply.results[0] if isinstance(reply, _Reply) else {}

    async def _wait_out(self, failure: Failure, fruitless_tries: int) -> None:
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since > self._patience_s:
            raise StartupError(f"no row was answered for {self._patience_s} s: {failure.message}")
        if failure.status not in self._told:
            self._told.add(failure.status)
            self._tell(f"Waiting to try again: {failure.message}")
        await asyncio.sleep(pause_s(fruitless_tries, failure.retry_after_s))

    async def _post(self, states: Sequence[bytes], headers: Mapping[str, str] | None = None) -> _Reply | Failure:
        body = msgspec.json.encode({**self._shared_fields, "states": [msgspec.Raw(state) for state in states]})
        payload = aiohttp.BytesPayload(body, content_type="application/json")
        try:
            async with self._session.post(f"{self._url}/v1/systemone/batch", data=payload, headers=headers) as response:
                text = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"no answer from {self._url} ({error}); check --url, or start a model with --serve"
            return Failure(HTTPStatus.SERVICE_UNAVAILABLE, cause)
        advice = response.headers.get("Retry-After", "")
        try:
            if response.status == HTTPStatus.OK:
                return msgspec.json.decode(text, type=_Reply)
            fields = msgspec.json.decode(text)
        except msgspec.DecodeError:
            fields = None
        return Failure.of(response.status, fields, int(advice) if advice.isdecimal() else 0)


def _stop(failure: Failure) -> StartupError:
    remedy = f" (this command sends ${KEY_VARIABLE})" if failure.status == HTTPStatus.UNAUTHORIZED else ""
    return StartupError(f"{failure.message}{remedy}")
