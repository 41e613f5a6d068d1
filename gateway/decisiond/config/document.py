"""YAML read so that text stays as it was typed, with the line of every value. No I/O."""

import codecs
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

import yaml
from yaml.reader import ReaderError

Location = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {_TAG + name for name in ("map", "seq", "str", "null", "bool", "int", "float", "timestamp", "value")}


@dataclass(frozen=True)
class Mistake:
    line: int
    message: str


@dataclass
class Document:
    """`content` is None where nothing could be read, and `mistakes` then says why."""

    content: object = None
    lines: dict[Location, int] = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)

    def mistake_at(self, location: Location, message: str) -> Mistake:
        """Steps that the file does not have are skipped, so a missing key is blamed on its mapping."""
        found: Location = ()
        for step in location:
            if (*found, step) in self.lines:
                found = (*found, step)
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in found).removeprefix(".")
        return Mistake(self.lines.get(found, 1), f"{path}: {message}" if path else message)


def read_document(data: bytes) -> Document:
    document = Document()
    try:
        if root := yaml.compose(data, yaml.SafeLoader):
            document.content = _read(root, (), document)
    except ReaderError as error:
        document.mistakes.append(_encoding_mistake(error, data))
    except yaml.MarkedYAMLError as error:
        document.mistakes.append(_syntax_mistake(error))
    except RecursionError:
        document.mistakes.append(Mistake(1, "an alias is used inside its own anchor; move it out"))
    if document.content is None and not document.mistakes:
        document.mistakes.append(Mistake(1, "the file is empty; start with `models: {demo: {source: demo}}`"))
    return document


def _read(node: yaml.Node, location: Location, document: Document) -> object:
    document.lines.setdefault(location, _line(node))
    if node.tag not in _KNOWN_TAGS:
        document.mistakes.append(Mistake(_line(node), "YAML tags are not supported; remove it, or quote the value"))
    if isinstance(node, yaml.SequenceNode):
        return [_read(item, (*location, index), document) for index, item in enumerate(node.value)]
    if isinstance(node, yaml.MappingNode):
        entries = _entries(node, document.mistakes)
        document.lines.update({(*location, name): _line(key) for name, (key, _) in entries.items()})
        return {name: _read(value, (*location, name), document) for name, (_, value) in entries.items()}
    return _scalar(node)


def _entries(mapping: yaml.MappingNode, mistakes: list[Mistake]) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in mapping.value:
        if key.tag == _TAG + "merge":
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if isinstance(base, yaml.MappingNode):
                    merged |= {name: entry for name, entry in _entries(base, mistakes).items() if name not in merged}
                else:
                    mistakes.append(Mistake(_line(key), "<< merges mappings only; write `<<: *anchor`"))
        elif not isinstance(key, yaml.ScalarNode):
            mistakes.append(Mistake(_line(key), "a key is a list or a mapping; put it in quotes"))
        elif key.value in own:
            first = _line(own[key.value][0])
            mistakes.append(Mistake(_line(key), f"{key.value!r} is repeated from line {first}; remove or rename one"))
        else:
            own[key.value] = (key, value)
    return merged | own


def _scalar(node: yaml.Node) -> object:
    """Only what spells back the same becomes a number or a boolean, so `no`, `1.10`, `0123` and dates stay text."""
    if node.tag == _TAG + "null":
        return None
    if node.tag != _TAG + "str":
        with suppress(ValueError):
            value = json.loads(node.value)
            if json.dumps(value) == node.value:
                return value
    return node.value


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _syntax_mistake(error: yaml.MarkedYAMLError) -> Mistake:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if r"'\t'" in str(error.problem):
        return Mistake(line, "YAML does not allow a tab here; use spaces")
    start = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
    cause = f"{error.context}{start}, {error.problem}" if error.context else str(error.problem)
    # PyYAML quotes names from the file, and a pasted API key that starts with * or ! looks like one.
    cause = re.sub(r"(alias|anchor|handle) '[^']*'", r"\1", cause)
    return Mistake(line, f"not valid YAML ({cause}); check indentation, brackets and quotes")


def _encoding_mistake(error: ReaderError, data: bytes) -> Mistake:
    if error.encoding != "unicode":
        line = data[: error.position].decode(error.encoding, "replace").count("\n") + 1
        return Mistake(line, f"the text is not valid {error.encoding.upper()}; save the file as UTF-8")
    if error.character == 0:
        return Mistake(1, "the file is binary, UTF-32, or UTF-16 with no byte order mark; save it as UTF-8")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    line = data.decode(encoding, "replace")[: error.position].count("\n") + 1
    return Mistake(line, f"YAML does not allow the character U+{error.character:04X}; remove it")
