"""Which gateway a command talks to, and with what key."""

import argparse
import os

from decisiond.config.keys import KEY_VARIABLE

URL_VARIABLE = "DECISIOND_URL"
DEFAULT_URL = "http://127.0.0.1:8080"


def add_url_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--url",
        type=lambda url: url.rstrip("/"),
        default=os.environ.get(URL_VARIABLE) or DEFAULT_URL,
        help=f"a running gateway; default: ${URL_VARIABLE}, or else {DEFAULT_URL}. Its key is ${KEY_VARIABLE}",
    )


def key_headers() -> dict[str, str]:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}
