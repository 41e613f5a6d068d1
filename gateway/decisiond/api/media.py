"""One picture or clip, from any of its spellings on the wire. What it is comes from its bytes, never its label."""

import binascii
import re
from hashlib import sha256
from typing import Any

import filetype

from decisiond.errors import InvalidRequest
from decisiond_worker.protocol.types import Location, Media, MediaKind

_SERVED: dict[str, tuple[MediaKind, str]] = {
    "jpg": ("image", "image/jpeg"),
    "png": ("image", "image/png"),
    "apng": ("image", "image/png"),
    "webp": ("image", "image/webp"),
    "gif": ("image", "image/gif"),
    "bmp": ("image", "image/bmp"),
    "wav": ("audio", "audio/wav"),
    "mp3": ("audio", "audio/mpeg"),
    "flac": ("audio", "audio/flac"),
    "ogg": ("audio", "audio/ogg"),
}
_FORMATS = "send a JPEG, PNG, WebP, GIF or BMP image, or WAV, MP3, FLAC or Ogg audio"
# filetype misses MP3s at telephone rates, and those with checksums.
_MP3_STARTS = (b"\xff\xe2", b"\xff\xe3", b"\xff\xfa")

_VIDEO_TYPES = ("video", "video_url", "input_video")
_PART_TYPES = (
    "image_url",
    "input_image",
    "input_audio",
    "audio",
    "audio_url",
    "video_url",
    "input_video",
    "input_file",
)
# These words are also ordinary data, so such an object counts as media only if it carries a payload.
_PAYLOAD_TYPES = ("image", "video", "file", "document")
_PAYLOAD_FIELDS = ("data", "data_base64", "base64", "file_data", "source", "image", "file")
_LINK_FIELDS = ("image_url", "input_audio", "audio", "audio_url", "url", "file_url")

# Fields that say nothing to a model. Any other would be lost with the part.
_LABEL_FIELDS = ("type", "detail", "format", "content_type", "media_type", "mime_type", "filename", "cache_control")

_HEADER = r'(?i:data:(?:[\w.+-]{1,40}/[\w.+-]{1,80})?(?:; ?[\w.+="-]{1,200}){0,8};base64,)'
# Lines may break only at a usual width. Words are base64 digits too, and must not be taken for the file's end.
_DIGITS = r"(?:(?:D{76}\r?\n)++|(?:D{64}\r?\n)++|(?:D{60}\r?\n)++)?+D*+=*+"
_STANDARD, _URL_SAFE = (_DIGITS.replace("D", digit) for digit in ("[A-Za-z0-9+/]", "[A-Za-z0-9_-]"))
_DATA_URL = re.compile(rf"\s*{_HEADER}")
_ONLY_BASE64 = re.compile(rf"\s*+({_HEADER})?+(?:{_STANDARD}|{_URL_SAFE})\s*+")
EMBEDDED_MEDIA = re.compile(rf"{_HEADER}(?=[A-Za-z0-9+/]{{24}}){_STANDARD}")
_URL = re.compile(r"\s*(?!data:)[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Shorter base64 is more likely a token or a hash, whose first bytes can look like a signature by chance.
_SHORTEST_BARE_FILE = 88
_SNIFFED_DIGITS = 48


def is_data_url(text: str) -> bool:
    return _DATA_URL.match(text) is not None


def is_only_media(text: str) -> bool:
    """A data URL, or a known kind of file in bare base64 as in Ollama's and Gemini's messages, and nothing else."""
    if len(text) < _SHORTEST_BARE_FILE and not is_data_url(text):
        return False
    found = _ONLY_BASE64.fullmatch(text)
    if found is None or found[1]:
        return found is not None
    start = text.strip().rstrip("=")[:_SNIFFED_DIGITS].encode().translate(_FROM_URL_SAFE)
    return len(start) == _SNIFFED_DIGITS and _file_type(binascii.a2b_base64(start)) is not None


def is_part(fields: dict[str, Any]) -> bool:
    kind = fields.get("type")
    if kind is None:
        return "content_type" in fields and _is_payload(fields.get("base64")) and not _lost_field(fields)
    if kind in _PAYLOAD_TYPES:
        return any(_is_payload(fields.get(name)) for name in _PAYLOAD_FIELDS) and not _lost_field(fields)
    return kind in _PART_TYPES


def _lost_field(fields: dict[str, Any]) -> str | None:
    """One that is neither the file nor a label of it."""
    filled = [
        name for name, value in fields.items() if value and name not in _LABEL_FIELDS and not name.startswith("x_")
    ]
    file = next((name for name in _PAYLOAD_FIELDS + _LINK_FIELDS if name in filled), None)
    return next((name for name in filled if name != file), None) if file else None


def invalid_base64(location: Location) -> InvalidRequest:
    message = "The item is not valid base64; encode the whole file, bare or as data:TYPE;base64,..."
    return InvalidRequest.at(location, message, "media_invalid")


def video_refusal(location: Location) -> InvalidRequest:
    return InvalidRequest.at(location, "Video is not served; send frames as images, or its sound", "media_unsupported")


def media_from_item(item: object, location: Location) -> Media:
    """`item` is a data URL, raw base64, or an object that holds one."""
    if isinstance(item, dict) and item.get("type") in _VIDEO_TYPES:
        raise video_refusal(location)
    while isinstance(item, dict):
        if lost := _lost_field(item):
            message = f"The model would not be shown the field {lost[:100]!r}; put it beside the item, not in it"
            raise InvalidRequest.at(location, message, "media_invalid")
        item = next(filter(None, map(item.get, _PAYLOAD_FIELDS + _LINK_FIELDS)), None)
    if not isinstance(item, str):
        raise InvalidRequest.at(location, "The item holds no file; give a data URL or base64", "media_invalid")
    if _URL.match(item):
        raise InvalidRequest.at(location, "URLs are never fetched; send the file itself as base64", "media_unsupported")
    header = _DATA_URL.match(item)
    try:
        digits = item[header.end() if header else 0 :].encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n\f\v")
        data = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise invalid_base64(location) from None
    return media_from_bytes(data, location)


def media_from_bytes(data: bytes, location: Location) -> Media:
    if not data:
        raise InvalidRequest.at(location, f"The file is empty; {_FORMATS}", "media_invalid")
    found = _file_type(data)
    if found is None:
        raise InvalidRequest.at(location, f"The file is of no known type; {_FORMATS}", "media_unsupported")
    if found.extension not in _SERVED:
        raise InvalidRequest.at(location, f"{found.mime} is not served; {_FORMATS}", "media_unsupported")
    return Media(*_SERVED[found.extension], data, sha256(data).digest(), location)


def _is_payload(value: object) -> bool:
    if isinstance(value, dict):
        return value.get("type") in ("base64", "url") or "file_data" in value
    return isinstance(value, str) and is_only_media(value)


def _file_type(data: bytes) -> Any:
    return filetype.get_type(ext="mp3") if data.startswith(_MP3_STARTS) else filetype.guess(data)
