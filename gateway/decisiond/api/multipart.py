"""A `multipart/form-data` body that has been read whole, split into its parts."""

import asyncio
import warnings

from aiohttp import (
    BadContentDispositionHeader,
    BadContentDispositionParam,
    BodyPartReader,
    MultipartReader,
    StreamReader,
)
from aiohttp.base_protocol import BaseProtocol
from aiohttp.helpers import parse_mimetype
from aiohttp.http import HttpProcessingError

from decisiond.api.assets import too_many_items
from decisiond.errors import InvalidRequest
from decisiond.limits import MAX_BODY_BYTES, MAX_MEDIA_ITEMS

_REQUEST_PART = "request"
_PREAMBLE_BYTES = 1024

# These quote the caller's header, which must not reach the log. The part then has no name, and is refused.
for _category in (BadContentDispositionHeader, BadContentDispositionParam):
    warnings.filterwarnings("ignore", category=_category)


def split_multipart(content_type: str, body: bytes) -> tuple[bytes, dict[str, bytes]]:
    """The JSON request, and the other parts by name. aiohttp's reader needs a loop, so call it where none runs."""
    boundary = parse_mimetype(content_type).parameters.get("boundary", "")
    # The reader would look for it line by line, through any number of lines.
    if not boundary or f"\n--{boundary}\r\n".encode(errors="replace") not in b"\n" + body[:_PREAMBLE_BYTES]:
        raise _invalid("does not begin with the boundary that its Content-Type names")
    try:
        parts = asyncio.run(_read_parts(content_type, body))
    # aiohttp reports some faults of a body by assertion.
    except ValueError, RuntimeError, AssertionError, HttpProcessingError:
        raise _invalid("is cut short or malformed") from None
    if _REQUEST_PART not in parts:
        raise _invalid(f"needs a part named `{_REQUEST_PART}` that holds the JSON")
    return parts.pop(_REQUEST_PART), parts


async def _read_parts(content_type: str, body: bytes) -> dict[str, bytes]:
    stream = StreamReader(BaseProtocol(asyncio.get_running_loop()), limit=MAX_BODY_BYTES)
    stream.feed_data(body)
    stream.feed_eof()
    parts: dict[str, bytes] = {}
    async for part in MultipartReader({"Content-Type": content_type}, stream):
        if not isinstance(part, BodyPartReader) or not part.name or part.name in parts:
            raise _invalid("needs a name of its own for each part, and no nested parts")
        if len(parts) > MAX_MEDIA_ITEMS:
            raise too_many_items(("assets",))
        parts[part.name] = bytes(await part.read())
    return parts


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest.at((), f"The multipart body {problem}", "multipart_invalid")
