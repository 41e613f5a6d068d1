"""`decisiond ask`: one question from the shell."""

import argparse
import base64
import sys
from collections import Counter
from pathlib import Path

import msgspec

from decisiond.commands.connection import add_url_option
from decisiond.commands.terminal import print_json
from decisiond.errors import StartupError

_QUESTION_ID = "question"


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "ask",
        help="ask a running gateway one question",
        description="Ask one question about a state. It is yes/no, unless it has options or levels.",
    )
    parser.set_defaults(command=_ask)
    parser.add_argument("question", metavar="QUESTION")
    state = parser.add_mutually_exclusive_group()
    state.add_argument("-s", "--state", metavar="TEXT", help="what the question is about; default: standard input")
    state.add_argument("-f", "--state-file", type=Path, metavar="FILE")
    parser.add_argument("--state-is-json", action="store_true", help="send the state as JSON, not as text")
    outcomes = parser.add_mutually_exclusive_group()
    outcomes.add_argument("-o", "--option", action="append", metavar="KEY[=DESCRIPTION]", help="repeat for each option")
    outcomes.add_argument("-l", "--level", action="append", metavar="TEXT", help="repeat for each level, lowest first")
    parser.add_argument("--media", action="append", default=[], type=Path, metavar="FILE", help="a picture or a clip")
    parser.add_argument("-m", "--model", help="a model or a route; default: the gateway's")
    parser.add_argument("--truncate", action="store_true", help="allow input that does not fit to be cut")
    parser.add_argument("--json", action="store_true", help=f"print the response; the question's id is {_QUESTION_ID}")
    add_url_option(parser)


def _ask(options: argparse.Namespace) -> None:
    from decisiond.commands.client import fetch_json

    reply = fetch_json(options.url, "/v1/systemone", _body(options))
    if options.json:
        print_json(reply)
        return
    from decisiond.commands.answer_view import show_answer

    show_answer(reply["answers"][_QUESTION_ID], reply)


def _body(options: argparse.Namespace) -> bytes:
    body: dict[str, object] = {"model": options.model, "questions": {_QUESTION_ID: _question(options)}}
    if options.media:
        body["files"] = [base64.b64encode(_read(path)).decode() for path in options.media]
    if options.truncate:
        body["truncate"] = True
    try:
        return msgspec.json.encode(body | {"state": _state(options)})
    except UnicodeEncodeError:
        raise StartupError("An argument is not valid UTF-8") from None


def _question(options: argparse.Namespace) -> dict[str, object]:
    if options.level:
        return {"type": "score", "instructions": options.question, "criteria": options.level}
    if not options.option:
        return {"type": "noul", "instructions": options.question}
    parts = [option.partition("=") for option in options.option]
    if len(parts) == 1:
        raise StartupError("A lone option always wins; give --option once for each of two or more")
    key, count = Counter(key for key, _, _ in parts).most_common(1)[0]
    if count > 1:
        raise StartupError(f"The option {key!r} is given {count} times; a key ends at its first `=`")
    criteria = {key: description or None for key, _, description in parts}
    return {"type": "choice", "instructions": options.question, "criteria": criteria}


def _state(options: argparse.Namespace) -> str | msgspec.Raw | None:
    text: str = _state_from_input(options.state_file) if options.state is None else options.state
    if not text.strip():
        if options.media:
            return None
        raise StartupError("There is no state; give --state TEXT or --state-file FILE, or pipe it in")
    if not options.state_is_json:
        return text
    try:
        # Raw, so that its numbers and the order of its keys arrive as they were written.
        return msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"The state is not JSON: {error}") from None


def _state_from_input(file: Path | None) -> str:
    if file is None and (sys.stdin is None or sys.stdin.isatty()):
        return ""
    data = _read(file) if file else sys.stdin.buffer.read()
    try:
        return data.decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError:
        raise StartupError(f"{file or 'Standard input'} is not UTF-8 text; a picture or clip goes in --media") from None


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}") from None
