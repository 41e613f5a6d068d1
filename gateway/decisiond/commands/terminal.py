"""Output in which other people's text stays text."""

import json
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

# Control characters, line separators, and the marks that reorder the text around them.
_ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def console() -> Console:
    """It reads no markup and no emoji codes in strings."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)
