"""Checks that an audio file is complete. libsndfile would silently decode a truncated one."""

import struct

from decisiond_worker.multimodal.errors import CorruptMediaError, InvalidMediaError
from decisiond_worker.multimodal.mp3 import is_mp3, normalize_mp3

_CHUNK = struct.Struct("<4sI")
# A tool that writes to a pipe cannot know the length. It leaves 0, or one of several values from about 2 GiB up.
_MIN_UNKNOWN_SIZE = 0x7FFF0000
_PAGE = struct.Struct("<4sxB20xB")
_FIRST_PAGE, _LAST_PAGE = 2, 4


def validate_container(data: bytes) -> bytes:
    """Return the bytes to decode. Any other format is rejected before it reaches libsndfile."""
    if data.startswith(b"RIFF") and data.startswith(b"WAVE", 8):
        return _validate_wav(data)
    if data.startswith(b"OggS"):
        return _validate_ogg(data)
    if data.startswith(b"fLaC"):
        # The FLAC decoder detects truncation itself.
        return data
    if is_mp3(data):
        return normalize_mp3(data)
    raise InvalidMediaError(
        "The audio is empty, corrupt or of another format; send WAV, MP3, FLAC, Ogg Vorbis or Ogg Opus"
    )


def _validate_wav(data: bytes) -> bytes:
    start = 12
    while (body_start := start + _CHUNK.size) <= len(data):
        name, size = _CHUNK.unpack_from(data, start)
        if name == b"data":
            available_size = len(data) - body_start
            if size == 0 or size >= _MIN_UNKNOWN_SIZE:
                return (
                    _CHUNK.pack(b"RIFF", len(data) - 8)
                    + data[8:start]
                    + _CHUNK.pack(name, available_size)
                    + data[body_start:]
                )
            if size <= available_size:
                return data
        start = body_start + size + size % 2
    raise CorruptMediaError("audio")


def _validate_ogg(data: bytes) -> bytes:
    start = flags = 0
    while (table_start := start + _PAGE.size) <= len(data) and data.startswith(b"OggS", start):
        _, flags, num_segments = _PAGE.unpack_from(data, start)
        if start and flags & _FIRST_PAGE:
            raise InvalidMediaError(
                "The Ogg file has several streams, as a video or concatenated files do; send one audio stream"
            )
        start = table_start + num_segments + sum(data[table_start : table_start + num_segments])
    if start > len(data) or not flags & _LAST_PAGE:
        raise CorruptMediaError("audio")
    return data
