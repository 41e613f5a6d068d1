"""The `decisiond` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from decisiond.commands import ask, batch, models
from decisiond.errors import StartupError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    command: Callable[[argparse.Namespace], None] = options.command
    try:
        command(options)
    except StartupError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="decisiond", description="Serve decision models over the System One API.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="serve models")
    serve.set_defaults(command=_hosting("serve"))
    _add_model_options(serve)
    serve.add_argument("--host", help="default: 127.0.0.1; any other needs API keys")
    serve.add_argument("--port", type=_port, help="default: 8080; 0 takes a free one")
    serve.add_argument("--log-format", choices=("text", "json"))

    check = commands.add_parser("check", help="check a configuration file, without loading or downloading anything")
    check.set_defaults(command=_hosting("check"))
    check.add_argument("file", type=Path, metavar="FILE")

    pull = commands.add_parser("pull", help="download models, so that serving them needs no network")
    pull.set_defaults(command=_hosting("pull"))
    _add_model_options(pull)

    for client in (models, ask, batch):
        client.add_parser(commands)
    return parser


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    choices = parser.add_mutually_exclusive_group(required=True)
    choices.add_argument(
        "sources", nargs="*", default=[], metavar="[NAME=]SOURCE", help="a GGUF file, or a hub repository[:quant]"
    )
    choices.add_argument("--config", type=Path, metavar="FILE", help="a YAML configuration")
    choices.add_argument("--demo", action="store_true", help="two small general models, to try things with")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError("a port is a number from 0 to 65535")
    return int(text)


def _hosting(name: str) -> Callable[[argparse.Namespace], None]:
    """Importing the configuration's schema takes longer than all that `ask` and `models` do."""
    return lambda options: getattr(import_module("decisiond.commands.hosting"), name)(options)


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"decisiond {version('decisiond')}")
        parser.exit()
