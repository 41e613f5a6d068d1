"""`serve`, `check` and `pull`: the commands that read a configuration."""

import argparse

import uvloop

from decisiond.backends.pool.machine import inspect_machine
from decisiond.config.loading import config_from_sources, demo_config, load_config
from decisiond.config.schema import Config
from decisiond.logs import configure_logging
from decisiond.sources import fetch
from decisiond.welcome import demo_welcome


def _config(options: argparse.Namespace) -> Config:
    if options.config:
        return load_config(options.config)
    return demo_config() if options.demo else config_from_sources(options.sources)


def serve(options: argparse.Namespace) -> None:
    # The HTTP stack takes a third of a second to import, which the other commands need not wait for.
    from decisiond import serve as server
    from decisiond.blueprint import Blueprint
    from decisiond.reloading import Reloader

    given = {name: value for name in ("host", "port", "log_format") if (value := getattr(options, name)) is not None}
    reloader = Reloader(
        options.config, lambda previous: Blueprint.draw(_config(options).model_copy(update=given), machine, previous)
    )
    config = _config(options).model_copy(update=given)
    configure_logging(config.log_format)
    machine = inspect_machine()
    blueprint = Blueprint.draw(config, machine)

    def on_ready(url: str) -> None:
        if options.demo:
            print(demo_welcome(url, needs_key=bool(blueprint.tenant_keys)), flush=True)

    uvloop.run(server.serve(blueprint, reloader, on_ready))


def check(options: argparse.Namespace) -> None:
    config = load_config(options.file)
    print(f"{options.file} is valid. Models: {', '.join(config.models)}")


def pull(options: argparse.Namespace) -> None:
    config = _config(options)
    configure_logging(config.log_format)
    for name, model in config.local_models.items():
        print(f"{name}: {fetch(model.source, model.revision, model.projector).model}", flush=True)
