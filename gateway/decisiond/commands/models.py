"""`decisiond models`: how a running gateway's models are doing."""

import argparse

from decisiond.commands.connection import add_url_option
from decisiond.commands.terminal import print_json


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("models", help="show each model's state, device, runtime, queue and cache hits")
    parser.set_defaults(command=_models)
    parser.add_argument("--json", action="store_true", help="print the reply of GET /v1/status")
    add_url_option(parser)


def _models(options: argparse.Namespace) -> None:
    from decisiond.commands.client import fetch_json

    status = fetch_json(options.url, "/v1/status")
    if options.json:
        print_json(status)
        return
    from decisiond.commands.status_view import show_status

    show_status(status)
