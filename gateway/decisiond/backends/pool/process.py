"""One worker process, and the socket to it."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import cast

from decisiond.logs import log_event
from decisiond.worker_python import build_worker_command
from decisiond_worker.protocol import messages

_ENVIRONMENT = {
    # numpy's idle threads would compete with llama.cpp's.
    "OPENBLAS_NUM_THREADS": "1",
    # On an abort, ggml would otherwise start a debugger and delay the restart.
    "GGML_NO_BACKTRACE": "1",
}
# By default llama.cpp's threads spin for milliseconds, and on busy cores the one that they wait for gets no turn.
_DEFAULT_ENVIRONMENT = {"GOMP_SPINCOUNT": "2000"}
_STDERR_CHUNK_BYTES = 4096


class _Frames(asyncio.Protocol):
    def __init__(self, on_message: Callable[[messages.FromWorker], None]) -> None:
        self._on_message = on_message
        self._buffer = bytearray()
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        buffer, header = self._buffer, messages.FRAME_HEADER.size
        buffer += data
        while len(buffer) >= header and len(buffer) >= (end := header + messages.FRAME_HEADER.unpack_from(buffer)[0]):
            message = messages.from_worker_decoder.decode(buffer[header:end])
            del buffer[:end]
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process, transport: asyncio.Transport, frames: _Frames) -> None:
        self._process = process
        self._transport = transport
        self.disconnected = frames.closed
        self.pid = process.pid
        self.last_words = ""
        self._relay = asyncio.create_task(self._relay_stderr())

    @classmethod
    async def start(
        cls, environment: Mapping[str, str], on_message: Callable[[messages.FromWorker], None]
    ) -> WorkerProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            frames = _Frames(on_message)
            transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: frames, sock=ours)
            try:
                process = await asyncio.create_subprocess_exec(
                    *build_worker_command("decisiond_worker", f"--socket={theirs.fileno()}"),
                    pass_fds=[theirs.fileno()],
                    env={**_DEFAULT_ENVIRONMENT, **environment, **_ENVIRONMENT},
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.DEVNULL,
                    stderr=asyncio.subprocess.PIPE,
                    # Ctrl-C is for the gateway, which still needs its workers to drain.
                    start_new_session=True,
                )
            except BaseException:
                transport.abort()
                raise
        return cls(process, transport, frames)

    def send(self, message: messages.ToWorker) -> None:
        if not self._transport.is_closing():
            self._transport.write(messages.encode_frame(message))

    def disconnect(self) -> None:
        self._transport.abort()

    async def end(self) -> int:
        """Kills it if it still runs, and gives its exit status. It holds its GPU memory until then."""
        self.disconnect()
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._relay
        return await self._process.wait()

    async def _relay_stderr(self) -> None:
        stderr = cast(asyncio.StreamReader, self._process.stderr)
        while chunk := await stderr.read(_STDERR_CHUNK_BYTES):
            for line in filter(str.strip, chunk.decode(errors="replace").splitlines()):
                self.last_words = line
                log_event("worker_stderr", logging.WARNING, pid=self.pid, line=line)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}"
