"""What the gateway adds in front of a provider that answers at once, beside a minimal proxy on the same libraries.

Each runs on one core, with the clients and the provider on another. Keys and tenants are on, every request is logged,
and the answer cache is bypassed.
"""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import uvloop

from benchmarks.servers import get_peak_megabytes
from tests.stand_in import answer
from tests.tools import free_port
from tests.workloads import prose, questions

ROUNDS, ROUND_S, CLIENTS = 7, 0.5, 32
BODY = {"model": "m", "state": prose(random.Random(0), 10), "questions": questions(random.Random(0), 3)}
REQUEST = (
    "POST /v1/systemone HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer key\r\nCache-Control: no-cache\r\n"
    f"Content-Type: application/json\r\nContent-Length: {len(json.dumps(BODY))}\r\n\r\n{json.dumps(BODY)}"
).encode()
ANSWERS = {name: answer(BODY["state"], name, each) for name, each in BODY["questions"].items()}
REPLY = json.dumps({"model": "m", "answers": ANSWERS, "usage": {"input_tokens": 200}})
RESPONSE = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(REPLY)}\r\n\r\n{REPLY}".encode()


class Provider(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if data.endswith(b"}"):
            self.transport.write(RESPONSE)


async def client(port: int, seconds: float) -> list[float]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    timings, deadline = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < deadline:
        writer.write(REQUEST)
        reply = await reader.read(65536)
        while not reply.endswith(b"}"):
            reply += await reader.read(65536)
        timings.append(time.perf_counter() - started)
        if not reply.startswith(b"HTTP/1.1 200"):
            raise SystemExit(reply)
    writer.close()
    return timings


async def launch(stack: ExitStack, command: list[str], log: Path) -> tuple[int, int]:
    port = free_port()
    arguments = [sys.executable, "-m", *(part.format(port=port) for part in command)]
    environment = os.environ | {"KEY": "key", "OTHER_KEY": "other"}
    process = stack.enter_context(
        subprocess.Popen(arguments, env=environment, stderr=stack.enter_context(log.open("w")))
    )
    stack.callback(process.kill)
    os.sched_setaffinity(process.pid, sorted(os.sched_getaffinity(0))[-1:])
    while process.poll() is None:
        try:
            await client(port, ROUND_S)
        except ConnectionError:
            await asyncio.sleep(0.1)
        else:
            return port, process.pid
    raise SystemExit(log.read_text())


async def main() -> None:
    provider = await asyncio.get_running_loop().create_server(Provider, "127.0.0.1", 0)
    direct = provider.sockets[0].getsockname()[1]
    url = f"http://127.0.0.1:{direct}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = {"provider": "liquid", "model": "d1.2", "base_url": url, "api_key_env": "KEY"}
        tenants = {"one": {"api_key_env": "KEY"}, "other": {"api_key_env": "OTHER_KEY"}}
        (folder / "config.yaml").write_text(json.dumps({"models": {"m": model}, "tenants": tenants}))
        commands = {
            "minimal proxy": ["benchmarks.minimal_proxy", "{port}", url],
            "decisiond": ["decisiond", "serve", "--config", str(folder / "config.yaml"), "--port", "{port}"],
        }
        servers = {name: await launch(stack, command, folder / name) for name, command in commands.items()}
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        added_ms, rates = {name: [] for name in servers}, {name: [] for name in servers}
        for _ in range(ROUNDS):
            for name, (port, _) in servers.items():
                direct_s, through_s = [statistics.median(await client(each, ROUND_S)) for each in (direct, port)]
                added_ms[name].append(1000 * (through_s - direct_s))
                loads = await asyncio.gather(*(client(port, ROUND_S) for _ in range(CLIENTS)))
                rates[name].append(sum(map(len, loads)) / ROUND_S)
        print(f"a body of {len(json.dumps(BODY))} bytes; medians of {ROUNDS} rounds")
        for name, (_, pid) in servers.items():
            latency, rate = statistics.median(added_ms[name]), statistics.median(rates[name])
            print(f"{name}: adds {latency:.3f} ms, serves {rate:.0f} a second, in {get_peak_megabytes(pid):.0f} MB")
        for what, figures in (("added latency", added_ms), ("requests a second", rates)):
            ratios = (ours / theirs for theirs, ours in zip(*figures.values(), strict=True))
            print(f"decisiond's {what} over the proxy's: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    uvloop.run(main())
