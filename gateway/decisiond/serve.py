"""Runs the gateway, from binding its port to the end of the drain."""

import asyncio
import gc
import signal
from collections.abc import Callable, Coroutine

import prometheus_client
from aiohttp import web

from decisiond.api.app import Api
from decisiond.blueprint import Blueprint
from decisiond.errors import StartupError
from decisiond.fleet import Fleet
from decisiond.gauges import FleetGauges
from decisiond.logs import log_event
from decisiond.reloading import Reloader

# Longer than the SDKs (30 s) and common load balancers (60 s) keep a connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 125
_LISTEN_BACKLOG = 2048
_FINAL_WRITES_S = 5
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


async def serve(blueprint: Blueprint, reloader: Reloader, on_ready: Callable[[str], None]) -> None:
    reloader.listen_for_signal()
    fleet = Fleet(blueprint)
    prometheus_client.REGISTRY.register(FleetGauges(fleet))
    api = Api(lambda: fleet.current)
    runner = web.AppRunner(
        api.application(),
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=_KEEP_ALIVE_S,
        shutdown_timeout=_FINAL_WRITES_S,
    )
    await runner.setup()
    try:
        url = await _listen(runner, blueprint.config.host, blueprint.config.port)

        async def start_and_reload() -> None:
            await fleet.start()
            api.has_started = True
            # Requests make many objects and few cycles, and by default all that is imported is searched often.
            gc.freeze()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            log_event("ready", url=url, models=",".join(fleet.current.models))
            on_ready(url)
            await reloader.run(fleet)

        await _run_until_signalled(api, fleet, start_and_reload)
    finally:
        await runner.cleanup()
        await fleet.close()
    log_event("stopped")


async def _run_until_signalled(api: Api, fleet: Fleet, manage: Callable[[], Coroutine[None, None, None]]) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    try:
        async with asyncio.TaskGroup() as group:
            residency, manager = group.create_task(fleet.residency.run()), group.create_task(manage())
            await signals.get()
            log_event("draining")
            api.is_draining = True
            manager.cancel()
            drained_or_signalled_again = [group.create_task(fleet.drain()), group.create_task(signals.get())]
            await asyncio.wait(drained_or_signalled_again, return_when=asyncio.FIRST_COMPLETED)
            for task in (residency, *drained_or_signalled_again):
                task.cancel()
    except* StartupError as errors:
        raise errors.exceptions[0] from None


async def _listen(runner: web.AppRunner, host: str, port: int) -> str:
    try:
        await web.TCPSite(runner, host, port, backlog=_LISTEN_BACKLOG).start()
    except OSError as error:
        raise StartupError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None
    address, bound_port = runner.addresses[0][:2]
    url = f"http://[{address}]:{bound_port}" if ":" in address else f"http://{address}:{bound_port}"
    log_event("listening", url=url)
    return url
