"""Checks a state, an instruction or a description, which may be any JSON, and takes the media out of it."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from decisiond.api.assets import too_many_items
from decisiond.api.media import EMBEDDED_MEDIA, invalid_base64, is_data_url, is_only_media, is_part, media_from_item
from decisiond.decisions import DecisionRequest, HostedQuestion
from decisiond.errors import InvalidRequest
from decisiond.limits import MAX_INTEGER_DIGITS, MAX_MEDIA_ITEMS, MAX_NESTING, MAX_TEXT_BYTES, MIB
from decisiond.questions import AnyWireQuestion, HostedOnly
from decisiond_worker.protocol.types import NULL, Json, Location, Media, MediaKind, Question

_SDK_PLACEHOLDER = re.compile(r"<image:[0-9a-f]{32}>")
_TOO_LARGE = 10**MAX_INTEGER_DIGITS


class _Mention(str):
    """The text, such as `[image 2]`, that stands for a value which was wholly an item of media."""


# msgspec leaves a subclass of str to the hook.
_encode = msgspec.json.Encoder(enc_hook=str).encode


def mention(kind: MediaKind, number: int) -> str:
    return f"[{kind} {number}]"


def too_much_text(size: int) -> InvalidRequest:
    message = f"The state and questions are {size} bytes of text or more, and the limit is {MAX_TEXT_BYTES // MIB} MiB"
    return InvalidRequest.at((), message, "too_long")


def within_text_limit(request: DecisionRequest) -> DecisionRequest:
    if (size := request.text_size) > MAX_TEXT_BYTES:
        raise too_much_text(size)
    return request


class ContentReader:
    """Reads one request. `media` holds its items in the order in which they were met."""

    def __init__(self, assets: Mapping[str, Media]) -> None:
        self.media: list[Media] = []
        self._assets = assets
        self._asset_mentions: dict[str, _Mention] = {}
        # The longest first, so that PIC1 is not found in PIC10.
        longest_first = sorted(assets, key=len, reverse=True)
        self._placeholders = re.compile("|".join(map(re.escape, longest_first))) if assets else None
        self._searched_characters = 0

    def read_field(self, name: str, items: object) -> None:
        if isinstance(items, list):
            for index, item in enumerate(items):
                self._add(media_from_item(item, (name, index)))
        elif items is not None:
            self._add(media_from_item(items, (name,)))

    def read_at(self, content: Any, location: Location) -> Any:
        """What is left of it without its media: None, if it was nothing else."""
        left = self._rewrite(content, location)
        return None if isinstance(left, _Mention) else left

    def read_content(self, state: Any, questions: Mapping[str, AnyWireQuestion]) -> tuple[Json, tuple[Question, ...]]:
        text = self._rewrite(state, ("state",))
        asked = tuple(self._question(question, ("questions", name)) for name, question in questions.items())
        if unused := [asset for name, asset in self._assets.items() if name not in self._asset_mentions]:
            message = "No text uses this asset; put its placeholder in the state or a question (not in a key)"
            raise InvalidRequest.at(unused[0].location, message, "media_invalid")
        if isinstance(text, _Mention):
            text = None
        elif isinstance(state, str) and self._assets and len(self.media) == 1:
            text = self._without_outer_placeholders(state)
        return _encode(text), asked

    def _without_outer_placeholders(self, state: str) -> str | None:
        """A lone picture comes before the state anyway, so at the state's edge it needs no mention."""
        ((placeholder, replacement),) = self._asset_mentions.items()
        inner = state
        if inner.lstrip().startswith(placeholder):
            inner = inner.lstrip().removeprefix(placeholder).lstrip()
        if inner.rstrip().endswith(placeholder):
            inner = inner.rstrip().removesuffix(placeholder).rstrip()
        return None if state and not inner else inner.replace(placeholder, replacement)

    def _question(self, question: AnyWireQuestion, location: Location) -> Question:
        if isinstance(question, HostedOnly):
            extra = {name: value for name, value in (question.model_extra or {}).items() if not name.startswith("x_")}
            fields = {
                name: self._member(name, value, location, 0) for name, value in extra.items() if value is not None
            }
            kind = "multiple" if question.type == "choice" else question.type
            body = _encode({"type": question.type, **fields})
            return HostedQuestion("choice", NULL, (), (body,), kind=kind)
        instructions, speech = question.instructions, None
        if isinstance(instructions, dict) and is_part(instructions):
            item = media_from_item(instructions, (*location, "instructions"))
            instructions, speech = (None, item) if item.kind == "audio" else (self._add(item), None)
        else:
            instructions = self._rewrite(instructions, (*location, "instructions"))
        options = question.options()
        descriptions = [
            self._member(int(key) if question.type == "score" else key, description, (*location, "criteria"), 0)
            for key, description in options.items()
        ]
        return Question(question.type, _encode(instructions), tuple(options), tuple(map(_encode, descriptions)), speech)

    def _rewrite(self, value: Any, location: Location, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self._rewrite_text(value, location)
        if isinstance(value, int | float) and not abs(value) < _TOO_LARGE:
            raise InvalidRequest.at(location, "The number is too large; send it as a string", "finite_number")
        if not isinstance(value, dict | list):
            return value
        if depth >= MAX_NESTING:
            where = location[: len(location) - depth]
            raise InvalidRequest.at(where, f"Content may be nested {MAX_NESTING} levels deep at most", "too_deep")
        if isinstance(value, list):
            items = [self._rewrite(item, (*location, index), depth + 1) for index, item in enumerate(value)]
            # As llama-server does with the parts of a chat message.
            return [item for item in items if not isinstance(item, _Mention)] if location[0] == "state" else items
        if is_part(value):
            return self._add(media_from_item(value, location))
        return {key: self._member(key, item, location, depth + 1) for key, item in value.items()}

    def _member(self, key: str | int, value: Any, parent: Location, depth: int) -> Any:
        if isinstance(key, str) and is_data_url(key):
            raise InvalidRequest.at(parent, "A key is a data URL; send media as a value", "media_invalid")
        return self._rewrite(value, (*parent, key), depth)

    def _rewrite_text(self, text: str, location: Location) -> str:
        if is_only_media(text):
            return self._add(media_from_item(text, location))
        if ";base64," in text:
            text = EMBEDDED_MEDIA.sub(lambda found: str(self._add(media_from_item(found[0], location))), text)
            if is_data_url(text):
                raise invalid_base64(location)
        if "<image:" in text and any(found not in self._assets for found in _SDK_PLACEHOLDER.findall(text)):
            message = "The text refers to an image that was not sent; attach it in `assets`"
            raise InvalidRequest.at(location, message, "media_invalid")
        if self._placeholders is None:
            return text
        if text in self._assets:
            return self._mention_asset(text)
        # Checked before replacing, since a short placeholder can multiply the text.
        self._searched_characters += len(text)
        if self._searched_characters > MAX_TEXT_BYTES:
            raise too_much_text(self._searched_characters)
        return self._placeholders.sub(lambda found: str(self._mention_asset(found[0])), text)

    def _mention_asset(self, placeholder: str) -> _Mention:
        if placeholder not in self._asset_mentions:
            self._asset_mentions[placeholder] = self._add(self._assets[placeholder])
        return self._asset_mentions[placeholder]

    def _add(self, item: Media) -> _Mention:
        if len(self.media) == MAX_MEDIA_ITEMS:
            raise too_many_items(item.location)
        self.media.append(item)
        return _Mention(mention(item.kind, sum(other.kind == item.kind for other in self.media)))
