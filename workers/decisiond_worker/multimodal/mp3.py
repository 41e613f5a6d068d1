"""Counts an MP3's frames. libsndfile stops at the length that a header declares or that the first frame implies."""

import re
import struct
from collections.abc import Iterator

from decisiond_worker.multimodal.errors import CorruptMediaError, InvalidMediaError

_HEADER = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..", re.DOTALL)
_PADDING = re.compile(rb"\0+")
_TRAILING_TAGS = (b"APETAGEX", b"LYRICSBEGIN")
_ID3V1_BYTES = 128
_MPEG_1 = 3
_SAMPLE_RATES = {_MPEG_1: (44100, 48000, 32000, 0), 2: (22050, 24000, 16000, 0), 0: (11025, 12000, 8000, 0)}
_MPEG_1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG_2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_XING_HEADER = struct.Struct(">4sII")
_HAS_FRAME_COUNT = 1


def is_mp3(data: bytes) -> bool:
    return data.startswith(b"ID3") or _HEADER.match(data) is not None


def normalize_mp3(data: bytes) -> bytes:
    """Return the audio frames without tags, preceded by a Xing frame that has their actual count."""
    frames = list(_iter_frames(data))
    if not frames:
        raise CorruptMediaError("audio")
    if len({(_get_sample_rate(frame), _is_mono(frame)) for frame in frames}) > 1:
        raise InvalidMediaError(
            "The MP3 changes its sample rate or channels midway, as concatenated files do; re-encode it"
        )
    offset = _get_xing_offset(frames[0])
    name, flags, frame_count = _XING_HEADER.unpack_from(frames[0].ljust(offset + _XING_HEADER.size), offset)
    if name in (b"Xing", b"Info"):
        xing_frame = frames.pop(0)
        if flags & _HAS_FRAME_COUNT and frame_count == len(frames):
            # The encoder's Xing frame also records its delay and padding.
            return b"".join([xing_frame, *frames])
        # Some encoders include the Xing frame in the count.
        if not frames or (flags & _HAS_FRAME_COUNT and frame_count > len(frames) + 1):
            raise CorruptMediaError("audio")
    return b"".join([_create_xing_frame(frames[0], len(frames)), *frames])


def _iter_frames(data: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(data) and not data.startswith(_TRAILING_TAGS, start):
        if header := _HEADER.match(data, start):
            size = _get_frame_size(header[0])
            yield data[start : start + size]
        elif data.startswith(b"ID3", start):
            size = 10 + sum(byte << 7 * index for index, byte in enumerate(data[start + 9 : start + 5 : -1]))
        elif data.startswith(b"TAG", start):
            size = _ID3V1_BYTES
        elif padding := _PADDING.match(data, start):
            size = padding.end() - start
        else:
            raise CorruptMediaError("audio")
        start += size
    if start > len(data):
        raise CorruptMediaError("audio")


def _create_xing_frame(reference_frame: bytes, frame_count: int) -> bytes:
    # No CRC, and a bit rate whose frames are large enough for the Xing header.
    header = bytes([reference_frame[0], reference_frame[1] | 1, 0x90 | reference_frame[2] & 0x0C, reference_frame[3]])
    xing_frame = header.ljust(_get_xing_offset(header), b"\0") + _XING_HEADER.pack(
        b"Xing", _HAS_FRAME_COUNT, frame_count
    )
    return xing_frame.ljust(_get_frame_size(header), b"\0")


def _get_frame_size(header: bytes) -> int:
    samples_per_frame, kbps = (1152, _MPEG_1_KBPS) if _get_mpeg_version(header) == _MPEG_1 else (576, _MPEG_2_KBPS)
    bits_per_second, sample_rate = 1000 * kbps[header[2] >> 4], _get_sample_rate(header)
    if not bits_per_second or not sample_rate:
        raise CorruptMediaError("audio")
    return samples_per_frame // 8 * bits_per_second // sample_rate + (header[2] >> 1 & 1)


def _get_xing_offset(header: bytes) -> int:
    mono, stereo = (21, 36) if _get_mpeg_version(header) == _MPEG_1 else (13, 21)
    return mono if _is_mono(header) else stereo


def _get_mpeg_version(header: bytes) -> int:
    return header[1] >> 3 & 3


def _get_sample_rate(header: bytes) -> int:
    return _SAMPLE_RATES[_get_mpeg_version(header)][header[2] >> 2 & 3]


def _is_mono(header: bytes) -> bool:
    return header[3] >> 6 == 3
