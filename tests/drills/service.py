"""What a Kubernetes Service does: gives each new connection to one of the listed pods, and leaves old ones alone."""

import asyncio
import random
import threading
from contextlib import suppress


class Service:
    def __init__(self, host, port):
        self.host, self.port, self.pods = host, port, []
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        self._server = self._loop.run_until_complete(asyncio.start_server(self._forward, self.host, self.port))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self):
        self._server.close()
        connections = asyncio.all_tasks() - {asyncio.current_task()}
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)

    async def _forward(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            pod_reader, pod_writer = await asyncio.open_connection(random.choice(self.pods), self.port)
            await asyncio.gather(_copy(reader, pod_writer), _copy(pod_reader, writer))
        writer.close()


async def _copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()
