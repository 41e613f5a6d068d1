"""The text of the messages and replies for an `OutputSchema`."""

from collections.abc import Sequence

from decisiond_worker.prompts import sentinels
from decisiond_worker.prompts.content import to_json
from decisiond_worker.protocol.types import OutputSchema, ScoredField

# A longer numeric range is described by its endpoints, which is clearer and much shorter.
_MAX_LISTED_NUMBERS = 5


def format_system_message(output_schema: OutputSchema) -> str:
    lines = [
        _format_field_line(field.name, field.description, _describe_allowed_values(field))
        for field in output_schema.scored_fields
    ]
    if output_schema.generated_field:
        lines.append(
            _format_field_line(
                output_schema.generated_field.name, output_schema.generated_field.description, "a string"
            )
        )
    parts = [output_schema.instructions, "Reply with one JSON object that has these fields:\n" + "\n".join(lines)]
    return "\n\n".join(filter(None, parts))


def format_user_message(parts: Sequence[str | int]) -> str:
    """Join `parts`, with a newline between two adjacent texts and no separator around an image."""
    segments = [sentinels.MEDIA if isinstance(part, int) else part for part in parts]
    for index in range(1, len(parts)):
        if isinstance(parts[index - 1], str) and isinstance(parts[index], str):
            segments[index] = "\n" + segments[index]
    return "".join(segments)


def format_scored_reply(field: ScoredField, value: str) -> str:
    """The final newline prevents a value such as 1 from being a prefix of another."""
    return f"{{\n  {to_json(field.name)}: {value}\n"


def format_generation_prefix(output_schema: OutputSchema, values: Sequence[str]) -> str:
    assert output_schema.generated_field
    scored_lines = "".join(
        f"  {to_json(field.name)}: {value},\n" for field, value in zip(output_schema.scored_fields, values, strict=True)
    )
    return f'{{\n{scored_lines}  {to_json(output_schema.generated_field.name)}: "'


def _format_field_line(name: str, description: str, allowed_values: str) -> str:
    return f"- {to_json(name)} ({allowed_values}){f': {description}' if description else ''}"


def _describe_allowed_values(field: ScoredField) -> str:
    values = field.values
    if field.is_numeric and len(values) > _MAX_LISTED_NUMBERS:
        return f"one of {values[0]}, {values[1]}, ... {values[-1]}"
    return f"one of {', '.join(values)}"
