"""Files as people save them, what is written for a spreadsheet, and the resume record."""

import csv
import io
import json
from pathlib import Path

import pytest

from decisiond.commands.batch.formats import output_format, without_formula
from decisiond.commands.batch.output import Job, open_output
from decisiond.commands.batch.source import Reading, Source
from decisiond.errors import StartupError
from decisiond.questions import Noul

STATES = [{"id": "1", "text": "café, 2,5\nagain"}, {"id": "2", "text": 'a;b "c"'}]
CLEAN = 'id,text\n1,"café, 2,5\nagain"\n2,"a;b ""c"""\n'
SEMICOLONS = 'id;text\n1;"café, 2,5\nagain"\n2;"a;b ""c"""\n'
JOB = Job("input", "questions", "options")


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", columns=(), encoding="utf-8", delimiter=None, header_row=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Source(tmp_path / name, Reading(columns, encoding, delimiter, header_row))

    return read


def states(source):
    return [json.loads(row.state) for row in source.rows()]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        "\ufeff" + SEMICOLONS.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace("id;", "id\t").replace(';"', '\t"'),
        "Tickets, March;\n;\n" + SEMICOLONS + ";\n\n",
        "Tickets\nfor March\n\n" + CLEAN,
        "\n\n" + CLEAN.replace("\n2", "\n\n,\n2"),
        ',id , text,\n,1,"café, 2,5\nagain",\n,2,"a;b ""c""",\n',
    ],
)
def test_a_csv_as_people_save_it_reads_as_the_clean_one(read, content):
    assert states(read(content)) == STATES


def test_options_settle_what_the_file_does_not(read):
    assert states(read(CLEAN.encode("cp1252"), encoding="cp1252")) == STATES
    assert states(read(CLEAN.encode("utf-16"), encoding="utf-16")) == STATES
    assert states(read("Exported,today\n" + CLEAN, header_row=2)) == STATES
    assert states(read(CLEAN, columns=["id"])) == ["1", "2"]


def test_punctuation_in_a_single_column_is_no_delimiter(read):
    texts = ["late; very late", "wet, too", "fine", "good"]
    assert states(read('text\nlate; very late\n"wet, too"\nfine\ngood\n')) == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), "--encoding"),
        (b"id,text\n".decode().encode("utf-16-le"), "NUL"),
        ("id,id\n1,2\n", "two columns named 'id'"),
        (",text\n0,a\n1,b\n", "row 1 or row 2"),
        (",a,b\n0,x,y\n", "column 1, which has no name"),
        ('id,text\n1,a\n2,"open\n3,c\n', "quotes in row 3"),
        ("text\nlate, very late\nwet, too\n", "--header-row"),
        ("Tickets, March\nid,text,team\n1,a,b\n", "--header-row"),
        ("Tickets,March,\nid,text,team\n1,a,b\n", "--header-row"),
        ("Tickets\n\ntext\nlate\nwet\n", "--header-row"),
        ("a,b;c\nd,e;f\n", "--delimiter"),
        ("id,text\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_csv_that_cannot_be_read_for_sure_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(StartupError, match=cause):
        read(content)


def test_a_bad_row_has_the_number_that_a_spreadsheet_shows(read):
    rows = read('id,text\n1,"a\nb"\n\n2,too,many\n3\n').rows()
    assert [(row.number, bool(row.error)) for row in rows] == [(2, False), (4, True), (5, False)]


def test_json_values_reach_the_output_as_they_were_written(read):
    source = read('{"price": 19.90, "id": 123456789012345678901234}\n\n{"a": 1, "a": 2}\n"bare"\n', "in.jsonl")
    rows = list(source.rows())
    assert [(row.number, bool(row.error)) for row in rows] == [(1, False), (3, True), (4, False)]
    assert rows[2].state == b'"bare"'
    for name, start in [("o.jsonl", '{"price":19.90,"id":123456789012345678901234,'), ("o.csv", "19.90,1234567890123")]:
        assert output_format(Path(name), source.columns, {}, "decision").lines(rows).startswith(start)


def test_text_cannot_become_a_formula_and_numbers_stay_numbers(read):
    for text in ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\n=1", "＝1", "-1e3*cmd"]:
        assert without_formula(text) == f"'{text}"
    for text in ["-5", "-1.5e-3", "-2,5", "+49", "-12%", "a=b", ""]:
        assert without_formula(text) == text
    source = read("=h,n\n=1+1,-5\n")
    form = output_format(Path("o.csv"), source.columns, {}, "decision")
    written = csv.reader(io.StringIO(form.header + form.lines(list(source.rows()))))
    assert [cells[:2] for cells in written] == [["'=h", "n"], ["'=1+1", "-5"]]


@pytest.mark.parametrize(("name", "column"), [("o.csv", "decision.q"), ("o.jsonl", "decision")])
def test_an_added_column_never_replaces_one_of_the_input(name, column):
    with pytest.raises(StartupError, match="--prefix"):
        output_format(Path(name), [column], {"q": Noul(type="noul")}, "decision")


@pytest.fixture
def begun(tmp_path):
    with open_output(tmp_path / "out.csv", JOB) as output:
        output.append("one\n")
        output.append("twö\n")
    return tmp_path / "out.csv"


@pytest.mark.parametrize("kept_bytes", range(4, 10))
def test_a_write_that_was_cut_at_any_byte_is_completed(begun, kept_bytes):
    begun.write_bytes(begun.read_bytes()[:kept_bytes])
    with open_output(begun, JOB) as output:
        output.append("three\n")
    assert begun.read_text() == "one\ntwö\nthree\n"


@pytest.mark.parametrize("edited", ["One\ntwö\n", "one\ntwö\nmine\n", "one\nmine", "on"])
def test_an_output_that_was_edited_is_left_alone(begun, edited):
    begun.write_text(edited)
    with pytest.raises(StartupError, match="edited"), open_output(begun, JOB):
        pass
    assert begun.read_text() == edited


def test_a_second_run_and_a_record_of_another_format_are_refused(begun):
    with open_output(begun, JOB), pytest.raises(StartupError, match="another run"), open_output(begun, JOB):
        pass
    begun.with_name("out.csv.resume").write_text('{"decisiond_batch": 2}')
    with pytest.raises(StartupError, match="format 2"), open_output(begun, JOB):
        pass


def test_a_blank_or_null_json_value_is_a_bad_row_as_an_empty_cell_is(read):
    chosen = read('{"t": ""}\n{"t": null }\n{"t": " \\n"}\n{"t": "null"}\n', "in.jsonl", columns=["t"])
    assert [bool(row.error) for row in chosen.rows()] == [True, True, True, False]
    assert [bool(row.error) for row in read('""\nnull\n"a"\n', "in.jsonl").rows()] == [True, True, False]
