"""One run, from the options to the summary."""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice

import aiohttp
import msgspec

from decisiond.commands.batch.client import Client
from decisiond.commands.batch.formats import Format, output_format
from decisiond.commands.batch.output import Job, Output, open_output
from decisiond.commands.batch.own_gateway import own_gateway
from decisiond.commands.batch.pipeline import run_pipeline
from decisiond.commands.batch.progress import Meter, metered
from decisiond.commands.batch.questions_file import Questions, read_questions
from decisiond.commands.batch.rows import Row
from decisiond.commands.batch.source import Reading, Source
from decisiond.commands.connection import key_headers
from decisiond.errors import StartupError

# Far past any chunk's time, so that only a gateway that has vanished without a word meets it.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)


def run_command(options: argparse.Namespace) -> None:
    try:
        _run(options)
    except OSError as error:
        raise StartupError(f"{error.filename or options.output}: {error.strerror}") from None


def _run(options: argparse.Namespace) -> None:
    for given in (options.input, options.questions):
        if options.output.exists() and options.output.samefile(given):
            raise StartupError(f"the output would overwrite {given}; choose another --output")
    questions = read_questions(options.questions)
    source = Source(options.input, Reading(options.column, options.encoding, options.delimiter, options.header_row))
    form = output_format(options.output, source.columns, questions.by_id, options.prefix)
    settings = [options.column, options.encoding, source.layout, options.prefix, options.truncate, form.header]
    job = Job(source.digest, sha256(questions.json).hexdigest(), sha256(msgspec.json.encode(settings)).hexdigest())
    if source.layout:
        print(f"The header is row {source.layout.header_row}: {str(source.columns)[1:-1]}", file=sys.stderr)

    with open_output(options.output, job) as output:
        tally = output.tally
        if tally.rows:
            print(f"{tally.rows:,} of {source.row_count:,} rows are already in {options.output}", file=sys.stderr)
        try:
            with _gateway(options) as url, metered(tally.rows, source.row_count) as meter:
                asyncio.run(_Run(source, form, output, meter).answer(url, questions, options))
        except StartupError, KeyboardInterrupt:
            if 0 < tally.rows < source.row_count:
                print(f"Stopped after {tally.rows:,} rows, which a later run will go on from.", file=sys.stderr)
            raise
    print(f"{options.output} is complete.\n{tally.summary()}")
    if not tally.answered:
        raise StartupError("every row was bad")


def _gateway(options: argparse.Namespace) -> AbstractContextManager[str]:
    if options.serve:
        return own_gateway(["--", options.serve])
    if options.config:
        return own_gateway([f"--config={options.config}"])
    return own_gateway(["--demo"]) if options.demo else nullcontext(options.url)


@dataclass(frozen=True)
class _Run:
    source: Source
    form: Format
    output: Output
    meter: Meter

    async def answer(self, url: str, questions: Questions, options: argparse.Namespace) -> None:
        shared = {"model": options.model, "questions": msgspec.Raw(questions.json), "truncate": options.truncate}
        async with aiohttp.ClientSession(headers=key_headers(), timeout=_TIMEOUT) as session:
            client = Client(session, url, shared, options.patience, self.meter.tell)
            client.has_answered = self.output.tally.answered > 0
            self.output.use_model(await client.connect())
            rows = islice(self.source.rows(), self.output.tally.rows, None)
            await run_pipeline(rows, len(questions.json), client.settle, self._write)
        self.source.require_unchanged()
        # Leaves a record that holds none of the rows' text.
        self.output.append("")

    def _write(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        self.source.require_unchanged()
        tally = self.output.tally
        text = ("" if tally.rows else self.form.header) + self.form.lines(rows)
        for row in rows:
            tally.add(row)
            if row.error:
                self.meter.tell(f"row {row.number}: {row.error}")
        self.output.append(text)
        self.meter.show(tally.rows)
