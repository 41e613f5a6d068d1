"""One blocking call to a gateway, for commands that must start fast. It uses no proxy and follows no redirect."""

import http.client
import json
from contextlib import closing
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from decisiond.commands.connection import URL_VARIABLE, key_headers
from decisiond.commands.failures import Failure
from decisiond.commands.terminal import printable
from decisiond.config.keys import KEY_VARIABLE
from decisiond.errors import StartupError

_CONNECT_TIMEOUT_S = 10
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


def fetch_json(url: str, path: str, body: bytes | None = None) -> Any:
    """The reply to a GET, or to a POST of `body`. Any failure is a StartupError."""
    try:
        status, data = _exchange(url, path, body)
    except (OSError, http.client.HTTPException) as error:
        raise StartupError(
            f"No answer from {url}: {printable(str(error))}. "
            f"Start a gateway with `decisiond serve`, or name yours with --url or {URL_VARIABLE}"
        ) from None
    try:
        reply = json.loads(data)
    except ValueError:
        raise StartupError(f"{url}{path} gave HTTP {status} with a body that is not decisiond's") from None
    if status == HTTPStatus.UNAUTHORIZED:
        problem = "is not a key of this gateway" if key_headers() else "is unset, and this gateway needs a key"
        raise StartupError(f"{KEY_VARIABLE} {problem}")
    if status != HTTPStatus.OK:
        raise StartupError(printable(Failure.of(status, reply).message))
    return reply


def _exchange(url: str, path: str, body: bytes | None) -> tuple[int, bytes]:
    headers = key_headers()
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise StartupError(f"{KEY_VARIABLE} cannot be sent in a header; a key is one line of ASCII")
    try:
        parts = urlsplit(url)
        connection = _CONNECTIONS[parts.scheme](parts.netloc, timeout=_CONNECT_TIMEOUT_S)
    except KeyError, ValueError, http.client.InvalidURL:
        raise StartupError(f"{url!r} is not a gateway's URL; write it as http://HOST:PORT") from None
    with closing(connection):
        connection.connect()
        # The gateway has a deadline of its own, which covers loading a model.
        connection.sock.settimeout(None)
        method = "GET" if body is None else "POST"
        connection.request(method, parts.path + path, body, headers | {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()
