"""Reads and parses a request's body within the limits, without holding up other callers."""

import asyncio
import gc
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

import jiter
from aiohttp import web
from aiohttp.http import HttpProcessingError

from decisiond.api.encodings import DECOMPRESSORS, expanded, not_as_encoded
from decisiond.api.multipart import split_multipart
from decisiond.errors import BodyTooLarge, InvalidRequest, Overloaded, SlowSender, UnsupportedEncoding
from decisiond.limits import MAX_BODY_BYTES, MAX_VALUES, MIB

Parsed = TypeVar("Parsed")

_ENCODINGS = ("identity", *DECOMPRESSORS)
_READ_TIMEOUT_S = 60
_ALL_BODIES_BYTES = 128 * MIB
_BYTES_BETWEEN_COLLECTIONS = 32 * MIB
_ON_LOOP_BYTES = 64 * 1024
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_MESSAGE_CHARACTERS = 200


class BodyReader:
    def __init__(self) -> None:
        self._held_bytes = self._uncollected_bytes = 0
        # One thread, since parsing holds the GIL and a parsed body is many times its size.
        self._executor = ThreadPoolExecutor(1, "parse")

    async def parse(self, request: web.Request, interpret: Callable[[Any, Mapping[str, bytes]], Parsed]) -> Parsed:
        """`interpret` is given the JSON, and a multipart body's other parts by name."""
        content_type = request.headers.get("Content-Type", "")
        is_multipart = content_type.lower().startswith("multipart/")

        def parse_body(body: bytes) -> Parsed:
            text, parts = split_multipart(content_type, body) if is_multipart else (body, {})
            return interpret(parse_json(text), parts)

        return await self.decode(request, parse_body, off_loop=is_multipart)

    async def decode(self, request: web.Request, read: Callable[[bytes], Parsed], *, off_loop: bool = False) -> Parsed:
        encoding, body = _checked_encoding(request), bytearray()

        def read_large() -> Parsed:
            if (data := expanded(bytes(body), encoding, MAX_BODY_BYTES)) is None:
                raise _too_large()
            self._collect_garbage_after(len(data))
            return read(data)

        try:
            await self._read(request, body)
            is_small = len(body) <= _ON_LOOP_BYTES and not off_loop
            if is_small and (data := expanded(bytes(body), encoding, _ON_LOOP_BYTES)) is not None:
                return read(data)
            return await asyncio.get_running_loop().run_in_executor(self._executor, read_large)
        finally:
            self._held_bytes -= len(body)
            body.clear()

    def _collect_garbage_after(self, size: int) -> None:
        """A refused body lives on in its error's traceback, and the collector counts objects, not their bytes."""
        self._uncollected_bytes += size
        if self._uncollected_bytes > _BYTES_BETWEEN_COLLECTIONS:
            self._uncollected_bytes = 0
            gc.collect()

    async def _read(self, request: web.Request, body: bytearray) -> None:
        try:
            async with nullcontext() if request.content.is_eof() else asyncio.timeout(_READ_TIMEOUT_S):
                while chunk := await request.content.readany():
                    body += chunk
                    self._held_bytes += len(chunk)
                    if len(body) > MAX_BODY_BYTES:
                        raise _too_large()
                    if self._held_bytes > _ALL_BODIES_BYTES and len(body) > _ON_LOOP_BYTES:
                        raise Overloaded("Too many large bodies are being read; try again shortly", 1)
        except TimeoutError:
            raise SlowSender(f"The body did not arrive within {_READ_TIMEOUT_S} s") from None
        except web.RequestPayloadError, HttpProcessingError:
            raise not_as_encoded() from None


def parse_json(body: bytes) -> Any:
    # Parsing cannot be interrupted, and these characters bound the number of values before it begins.
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        message = f"The body has more than {MAX_VALUES} commas and opening brackets; send less"
        raise InvalidRequest.at((), message, "too_long")
    try:
        # A repeated key would drop a question or an option unseen.
        return jiter.from_json(
            body.removeprefix(_BYTE_ORDER_MARK),
            allow_inf_nan=False,
            catch_duplicate_keys=True,
            cache_mode="keys",
        )
    except ValueError as error:
        message = f"The body is not valid JSON in UTF-8: {str(error)[:_MESSAGE_CHARACTERS]}"
        raise InvalidRequest.at((), message, "json_invalid") from None


def _checked_encoding(request: web.Request) -> str:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    if (encoding := request.headers.get("Content-Encoding", "identity").lower()) not in _ENCODINGS:
        raise UnsupportedEncoding(f"Content-Encoding must be one of: {', '.join(_ENCODINGS)}")
    return encoding


def _too_large() -> BodyTooLarge:
    return BodyTooLarge(f"The body is larger than {MAX_BODY_BYTES // MIB} MiB, counted after decompression")
