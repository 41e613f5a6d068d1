"""An OpenAI request as the System One body that means the same, and a fault's way back to the caller's field."""

import json
from collections.abc import Sequence
from typing import Any

from decisiond.api.content import mention
from decisiond.api.openai_request import (
    ChoiceQuestion,
    InputImage,
    InputJson,
    InputMessage,
    InputPart,
    Item,
    Level,
    OpenAIRequest,
    Option,
    OutputPart,
    OutputRefusal,
    Question,
    ScoreQuestion,
    ToolItem,
)
from decisiond.errors import Fault, InvalidRequest
from decisiond_worker.protocol.types import Location, is_blank

Parts = Sequence[InputPart | OutputPart]


class Translation:
    """`here` is a location in the System One body, and `there` is the one in the caller's."""

    def __init__(self, request: OpenAIRequest) -> None:
        self.images: list[str] = []
        self._origins: dict[Location, Location] = {
            ("model",): ("model",),
            ("state",): ("input",),
            ("images",): ("input",),
            ("questions",): ("questions",),
        }
        self._verbatim: set[Location] = set()
        """Origins below which both bodies have the same shape."""
        state = self._state(request.input)
        ids = _question_ids(request.questions)
        questions = {
            id_: self._question(question, ("questions", id_), ("questions", index))
            for index, (id_, question) in enumerate(zip(ids, request.questions, strict=True))
        }
        self.body = {
            "model": request.model,
            "truncate": request.truncate,
            "images": self.images,
            "state": state,
            "questions": questions,
        }

    def in_callers_terms(self, error: InvalidRequest) -> InvalidRequest:
        return InvalidRequest([Fault(self._origin(each.location), each.message, each.code) for each in error.faults])

    def _origin(self, location: Location) -> Location:
        for length in range(len(location), 0, -1):
            if (start := location[:length]) in self._origins:
                return self._origins[start] + (location[length:] if start in self._verbatim else ())
        return ()

    def _state(self, input: str | Sequence[Item]) -> Any:
        if isinstance(input, str):
            return input
        first = input[0]
        if len(input) == 1 and isinstance(first, InputMessage) and first.role == "user":
            mentions_images = not _has_images_at_one_end(first.content)
            return self._content(first.content, ("state",), ("input", 0, "content"), mentions_images)
        return [self._item(item, ("state", index), ("input", index)) for index, item in enumerate(input)]

    def _item(self, item: Item, here: Location, there: Location) -> dict[str, Any]:
        # A tool item's `id` names it in OpenAI's storage, and a message's `type` is always the same.
        unshown = "id" if isinstance(item, ToolItem) else "type"
        fields = {name: value for name, value in item if name != unshown and value is not None}
        return {name: self._content(value, (*here, name), (*there, name)) for name, value in fields.items()}

    def _content(self, content: str | Parts, here: Location, there: Location, mentions_images: bool = True) -> Any:
        self._origins[here] = there
        if isinstance(content, str):
            return content
        values = {index: self._part(part, (*there, index)) for index, part in enumerate(content)}
        if not mentions_images:
            values = {index: value for index, value in values.items() if not isinstance(content[index], InputImage)}
        if all(isinstance(value, str) for value in values.values()):
            return "\n".join(values.values()) if values else None
        for position, index in enumerate(values):
            place = here if len(values) == 1 else (*here, position)
            self._origins[place] = (*there, index)
            if isinstance(content[index], InputJson):
                self._origins[place] += ("data",)
                self._verbatim.add(place)
        return next(iter(values.values())) if len(values) == 1 else list(values.values())

    def _part(self, part: InputPart | OutputPart, there: Location) -> Any:
        if isinstance(part, InputImage):
            self._origins["images", len(self.images)] = (*there, "image_url")
            self.images.append(part.image_url)
            return mention("image", len(self.images))
        if isinstance(part, InputJson):
            return part.data
        return {"refusal": part.refusal} if isinstance(part, OutputRefusal) else part.text

    def _question(self, question: Question, here: Location, there: Location) -> dict[str, Any]:
        self._origins[here] = there
        instructions = self._content(question.instructions, (*here, "instructions"), (*there, "instructions"))
        # The format requires instructions, so this is how to ask a model whose question is fixed.
        fields = {"type": "noul", "instructions": None if instructions == "" else instructions}
        if isinstance(question, ChoiceQuestion):
            keys = _option_keys(question.choices)
            self._origins[*here, "choice", "criteria"] = self._origins[*here, "criteria"] = (*there, "choices")
            self._origins |= {(*here, "criteria", key): (*there, "choices", index) for index, key in enumerate(keys)}
            criteria = {key: option.description for key, option in zip(keys, question.choices, strict=True)}
            return fields | {"type": "choice", "criteria": criteria}
        if isinstance(question, ScoreQuestion):
            self._origins[*here, "criteria"] = (*there, "levels")
            self._verbatim.add((*here, "criteria"))
            return fields | {"type": "score", "criteria": list(map(_level_text, question.levels))}
        return fields


def _has_images_at_one_end(content: str | Parts) -> bool:
    """A model is shown images before the state, so the place of such images says nothing more."""
    kinds = [] if isinstance(content, str) else [isinstance(part, InputImage) for part in content]
    return kinds in (sorted(kinds), sorted(kinds, reverse=True))


def _question_ids(questions: Sequence[Question]) -> list[str]:
    """Some families show the model the ids, so a name is kept wherever it can be."""
    names = {question.name for question in questions}
    ids: dict[str, None] = {}
    for position, question in enumerate(questions, 1):
        id_ = question.name
        if not id_ or id_ in ids:
            id_ = f"{id_ or 'question'}_{position}"
            while id_ in names or id_ in ids:
                id_ += "_"
        ids[id_] = None
    return list(ids)


def _option_keys(options: Sequence[Option]) -> list[str]:
    """A string that reads like one of the booleans is put in quotes, so that the model can tell the two apart."""
    booleans = {json.dumps(option.value) for option in options if isinstance(option.value, bool)}
    taken = booleans | {option.value for option in options}

    def key_of(value: str | bool) -> str:
        if isinstance(value, bool):
            return json.dumps(value)
        if value in booleans:
            while value in taken:
                value = f'"{value}"'
        return value

    return [key_of(option.value) for option in options]


def _level_text(level: Level) -> str:
    return ": ".join(text for text in (level.label, level.description or "") if not is_blank(text))
