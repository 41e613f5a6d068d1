"""`decisiond batch`: the same questions about every row of a file."""

import argparse
import codecs
from pathlib import Path

from decisiond.commands.connection import add_url_option


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "batch",
        help="answer questions about every row of a CSV or JSONL file",
        epilog="After an interruption, run the same command again to go on.",
    )
    parser.set_defaults(command=_batch)
    parser.add_argument("input", type=Path, metavar="INPUT", help="a .csv, .tsv or .jsonl file")
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE", help="questions by id, as JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a new .csv, .tsv or .jsonl file")
    parser.add_argument("--model", metavar="NAME", help="a model or a route; default: the gateway's default")
    parser.add_argument("--truncate", action="store_true", help="cut a row that does not fit, and say so beside it")
    parser.add_argument("--prefix", default="decision", metavar="NAME", help="begins added columns; default: decision")
    parser.add_argument(
        "--patience", type=_positive, default=300, metavar="SECONDS", help="how long to wait out failures; default: 300"
    )

    where = parser.add_argument_group("who answers").add_mutually_exclusive_group()
    add_url_option(where)
    where.add_argument("--serve", metavar="SOURCE", help="start this GGUF file, or hub repository[:quant], for the run")
    where.add_argument("--config", type=Path, metavar="FILE", help="start this configuration's models for the run")
    where.add_argument("--demo", action="store_true", help="start the demo's models for the run")

    reading = parser.add_argument_group("reading the input")
    reading.add_argument(
        "--column", action="append", default=[], metavar="NAME", help="show the model only this column; may be repeated"
    )
    reading.add_argument("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    reading.add_argument("--delimiter", type=_delimiter, help="one character, or `tab`; default: found from the file")
    reading.add_argument("--header-row", type=_positive, metavar="N", help="default: found from the file")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number, 1 or more")
    return int(text)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no text encoding; try cp1252 or utf-16") from None
    return codecs.lookup(name).name


def _delimiter(text: str) -> str:
    delimiter = "\t" if text in ("tab", r"\t") else text
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError("give one character other than a quote, or `tab`")
    return delimiter


def _batch(options: argparse.Namespace) -> None:
    # The HTTP stack takes a third of a second to import, which the other commands need not wait for.
    from decisiond.commands.batch.command import run_command

    run_command(options)
