"""Serves the playground's files. They hold no data, so they need no key."""

from functools import partial
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

_PAGE = "index.html"
# Spelt out, because a browser refuses a module of the wrong type and the system's own table may be wrong.
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "media-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # Modules of two releases must not meet in one page.
    "Cache-Control": "no-cache",
}


def routes() -> list[web.RouteDef]:
    """One for each file, so that no part of a URL ever becomes a path."""
    return [
        web.get("/" if file.name == _PAGE else f"/playground/{file.name}", partial(_send, file.read_bytes(), kind))
        for file in (files("decisiond") / "playground").iterdir()
        if (kind := _CONTENT_TYPES.get(PurePath(file.name).suffix))
    ]


async def _send(body: bytes, content_type: str, http: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
