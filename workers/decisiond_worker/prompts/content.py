"""Serializes and transforms the JSON content of a request."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.prompts.truncation import check_rendered_size


def to_json(
    value: Any,
    *,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
    ensure_ascii: bool = False,
) -> str:
    """Return exactly the output of `json.dumps`, which the models were trained on."""
    if indent and not separators:
        # With `indent`, json.dumps can fall back to its Python encoder, which takes ten times as long.
        return msgspec.json.format(json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys), indent=indent)
    return json.dumps(value, indent=indent, separators=separators, sort_keys=sort_keys, ensure_ascii=ensure_ascii)


def to_text_or_json(content: Any, indent: int | None = None) -> str:
    return content if isinstance(content, str) else to_json(content, indent=indent)


def map_strings(content: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to every string, including object keys."""
    if isinstance(content, str):
        return transform(content)
    if isinstance(content, list):
        return [map_strings(item, transform) for item in content]
    if not isinstance(content, dict):
        return content
    transformed = {transform(key): map_strings(value, transform) for key, value in content.items()}
    if len(transformed) < len(content):
        raise UnsupportedInputError(
            "unreadable_text", "two keys of an object are identical after this model's escaping; rename one"
        )
    return transformed


def sort_keys(content: Any) -> Any:
    if isinstance(content, list):
        return [sort_keys(item) for item in content]
    return {key: sort_keys(content[key]) for key in sorted(content)} if isinstance(content, dict) else content


def to_plain_lines(content: Any) -> str:
    """Return one `path: value` line for each leaf, for vocabularies that have no braces or indentation."""
    lines, num_characters = [], 0
    for line in _iter_lines(content, ()):
        num_characters += len(line)
        check_rendered_size(num_characters)
        lines.append(line)
    return "\n".join(lines)


def _iter_lines(content: Any, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(content, dict | list) and content:
        for key, value in content.items() if isinstance(content, dict) else enumerate(content, 1):
            yield from _iter_lines(value, (*path, str(key)))
    else:
        text = "none" if content in ({}, []) else to_text_or_json(content)
        yield f"{' '.join(path)}: {text}" if path else text
