"""Closed-loop HTTP clients that keep their connections alive, and cost far less per request than any server here."""

import asyncio
import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import uvloop

from tests.workloads import Request

CONTENT_LENGTH_PATTERN = re.compile(rb"\r\ncontent-length: *(\d+)")


class RequestFailedError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Response:
    request: Request
    status: int
    body: bytes
    latency_s: float

    @property
    def is_answer(self) -> bool:
        return self.status == 200 and list(json.loads(self.body)["answers"]) == list(self.request["questions"])


@dataclass(frozen=True)
class LoadResult:
    responses: list[Response]
    duration_s: float

    @property
    def question_count(self) -> int:
        return sum(len(response.request["questions"]) for response in self.responses)

    @property
    def questions_per_second(self) -> float:
        return self.question_count / self.duration_s


def run_clients(url: str, lanes: Sequence[Iterable[Request]]) -> LoadResult:
    """Send each lane's requests in order on a connection of its own. Raise RequestFailedError unless all succeed."""

    async def run_all_clients() -> LoadResult:
        start_time = time.perf_counter()
        responses_by_lane = await asyncio.gather(*(_run_client(url, lane) for lane in lanes))
        duration_s = time.perf_counter() - start_time
        return LoadResult([response for responses in responses_by_lane for response in responses], duration_s)

    result = uvloop.run(run_all_clients())
    if failures := [response for response in result.responses if not response.is_answer]:
        raise RequestFailedError(
            f"{len(failures)} of {len(result.responses)} requests to {url} failed, "
            f"the first with status {failures[0].status}: {failures[0].body[:300]!r}"
        )
    return result


def limit_duration(requests: Iterable[Request], duration_s: float) -> Iterator[Request]:
    """Yield at least one request, and then more until `duration_s` has passed since the first."""
    deadline = time.monotonic() + duration_s
    for request in requests:
        yield request
        if time.monotonic() >= deadline:
            return


async def _run_client(url: str, requests: Iterable[Request]) -> list[Response]:
    address = urlsplit(url)
    header = f"POST /v1/systemone HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n".encode()
    responses, writer = [], None
    try:
        for request in requests:
            if writer is None or writer.is_closing():
                reader, writer = await asyncio.open_connection(address.hostname, address.port)
            request_body = json.dumps(request).encode()
            start_time = time.perf_counter()
            writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (header, len(request_body), request_body))
            response_header = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(CONTENT_LENGTH_PATTERN.search(response_header)[1]))
            responses.append(Response(request, int(response_header[9:12]), body, time.perf_counter() - start_time))
            # llama-server ends a connection after 100 requests.
            if b"\r\nconnection: close" in response_header:
                writer.close()
    finally:
        if writer:
            writer.close()
    return responses
