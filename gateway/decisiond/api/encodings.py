"""A compressed body, expanded no further than a limit."""

import zlib
from collections.abc import Callable
from compression import zstd
from typing import Any

from decisiond.errors import InvalidRequest

_GZIP_WINDOW = 16 + zlib.MAX_WBITS
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(_GZIP_WINDOW),
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


def expanded(body: bytes, encoding: str, limit: int) -> bytes | None:
    """None if it is larger than `limit`."""
    if encoding not in DECOMPRESSORS:
        return body if len(body) <= limit else None
    decompressor = DECOMPRESSORS[encoding]()
    try:
        data: bytes = decompressor.decompress(body, limit + 1)
    except zlib.error, zstd.ZstdError:
        raise not_as_encoded() from None
    if len(data) > limit:
        return None
    if not decompressor.eof or decompressor.unused_data:
        raise not_as_encoded()
    return data


def not_as_encoded() -> InvalidRequest:
    message = "The body is cut short, or is not one stream of what its Content-Encoding says"
    return InvalidRequest.at((), message, "encoding_invalid")
