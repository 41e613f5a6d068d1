"""Sends bodies past each stated limit, many at once, to a gateway and a worker whose memory is capped.

Another caller asks all the while. Slow senders are given their full time.
"""

import asyncio
import base64
import gzip
import json
import resource
import struct
import sys
import time
import zlib
from urllib.parse import urlsplit

import psutil

from benchmarks.servers import get_peak_megabytes
from decisiond import limits
from decisiond.api.encodings import zstd
from tests.harness import Gateway
from tests.models import tiny_model, tiny_projector
from tests.pictures import clip, picture

AT_ONCE, SLOW_SENDERS = 12, 300
ROOM_BYTES = 768 * limits.MIB
QUICK_S, SLOW_BODY_S, SLOW_HEADERS_S, BYSTANDER_S = 10, 70, 135, 3
NOUL = {"type": "noul"}


def request(body, path="/v1/systemone", **headers):
    fields = {
        "Host": "test",
        "Cache_Control": "no-cache",
        **({} if "Transfer_Encoding" in headers else {"Content_Length": len(body)}),
    }
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in (fields | headers).items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def asking(path="/v1/systemone", **fields):
    return request(
        json.dumps({"state": "x", "questions": {"q": NOUL}} | fields if path == "/v1/systemone" else fields).encode(),
        path,
    )


def huge_picture():
    small = bytearray(picture())
    small[16:24] = struct.pack(">II", 30_000, 30_000)
    small[29:33] = struct.pack(">I", zlib.crc32(small[12:29]))
    return bytes(small)


def with_files(*files):
    return asking(files=[base64.b64encode(file).decode() for file in files])


def excesses():
    spaces, large = b" " * 500 * limits.MIB, b" " * (limits.MAX_BODY_BYTES + 1)
    options = {str(number): None for number in range(limits.MAX_OPTIONS + 1)}
    yield "a stated length", request(large)
    yield "chunks", request(b"%x\r\n%s\r\n0\r\n\r\n" % (len(large), large), Transfer_Encoding="chunked")
    for name, compress in ("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd.compress):
        yield f"500 MiB in {name}", request(compress(spaces), Content_Encoding=name)
    yield "values", request(b'{"state": [%s1]}' % (b"[]," * 10_000_000))
    yield "values in zstd", request(zstd.compress(b'{"state": [%s1]}' % (b"[]," * 10_000_000)), Content_Encoding="zstd")
    yield "nesting", request(b'{"questions": {"q": {"type": "noul"}}, "state": %s}' % (b"[" * 150 + b"]" * 150))
    yield "deep nesting", request(b"[" * 100_000)
    yield "digits", request(b'{"questions": {"q": {"type": "noul"}}, "state": [%s]}' % (b"9" * 1_000_000))
    yield "text", asking(state="x " * 19 * limits.MIB)
    yield "context", asking(state="word " * 200_000)
    yield "questions", asking(questions=dict.fromkeys(map(str, range(limits.MAX_QUESTIONS + 1)), NOUL))
    yield "options", asking(questions={"q": {"type": "choice", "criteria": options}})
    yield "levels", asking(questions={"q": {"type": "score", "criteria": ["x"] * (limits.MAX_LEVELS + 1)}})
    yield "pictures", with_files(*[picture()] * (limits.MAX_MEDIA_ITEMS + 1))
    yield "pixels", with_files(huge_picture())
    yield "a clip's length", with_files(clip(301, kind="FLAC"))
    yield "a placeholder", asking(assets={"p" * (limits.MAX_PLACEHOLDER_CHARACTERS + 1): {}})
    yield "states", asking("/v1/systemone/batch", states=["x"] * (limits.MAX_BATCH_STATES + 1), questions={"q": NOUL})
    yield "contexts", asking("/v1/decision", contexts=["x"] * 257, schema={"a": {"type": "boolean", "description": ""}})


async def send(address, data, drip=b""):
    """The status, or 0 if the connection is closed without one. And the seconds."""

    async def write():
        for start in range(0, len(data), limits.MIB):
            writer.write(data[start : start + limits.MIB])
            await writer.drain()
        while drip:
            await asyncio.sleep(1)
            writer.write(drip)

    started = time.monotonic()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writing = asyncio.create_task(write())
    try:
        line = await asyncio.wait_for(reader.readline(), 2 * SLOW_HEADERS_S)
    except ConnectionError, TimeoutError:
        line = b""
    writing.cancel()
    await asyncio.gather(writing, return_exceptions=True)
    writer.transport.abort()
    return int(line.split()[1]) if line else 0, time.monotonic() - started


async def drill(address):
    problems, bystander = [], []

    async def keep_asking():
        while True:
            bystander.append(await send(address, asking()))
            await asyncio.sleep(0.05)

    async def refused(name, sends, statuses, within_s):
        found, seconds = zip(*await asyncio.gather(*sends), strict=True)
        print(f"{name}: {sorted(set(found))}, the slowest in {max(seconds):.1f} s", flush=True)
        if not set(found) <= statuses or max(seconds) > within_s:
            problems.append(name)

    cases = list(excesses())
    asker = asyncio.create_task(keep_asking())
    slow = [
        ("slow bodies", request(b"{", Content_Length=1000), 408, SLOW_BODY_S),
        ("slow headers", b"POST /v1/systemone HTTP/1.1\r\nX: ", 0, SLOW_HEADERS_S),
    ]
    async with asyncio.TaskGroup() as group:
        for name, start, status, within_s in slow:
            sends = [send(address, start, b"a") for _ in range(SLOW_SENDERS)]
            group.create_task(refused(name, sends, {status}, within_s))
        for name, data in cases:
            await refused(name, [send(address, data) for _ in range(AT_ONCE)], {400, 413, 422, 429}, QUICK_S)
    asker.cancel()
    statuses, seconds = zip(*bystander, strict=True)
    print(f"the other caller: {len(statuses)} requests, {sorted(set(statuses))}, the slowest in {max(seconds):.1f} s")
    return problems + ["the other caller"] * (set(statuses) != {200} or max(seconds) > BYSTANDER_S)


def main():
    model = {"source": tiny_model("lfm2-d1-omni"), "projector": tiny_projector("lfm2-d1-omni"), "threads": 1}
    with Gateway({"m": model}) as gateway:
        pids = [gateway.process.pid, *gateway.worker_pids()]
        for pid in pids:
            cap = psutil.Process(pid).memory_info().data + ROOM_BYTES
            resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
        problems = asyncio.run(drill(urlsplit(gateway.url)))
        problems += gateway.events("internal_error") + gateway.events("worker_lost")
        print(
            f"peak resident MB: the gateway {get_peak_megabytes(pids[0]):.0f}, "
            f"and its worker {get_peak_megabytes(pids[1]):.0f}"
        )
    sys.exit(f"not as it should be: {problems}" if problems else print("no problems"))


if __name__ == "__main__":
    main()
