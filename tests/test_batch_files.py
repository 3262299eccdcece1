"""Reading and writing tables, with no model. The files come from pandas, openpyxl and pyarrow."""

import csv
import datetime
import decimal
import gzip
import io
import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from atom_jax.entrypoints.batch import records, writing
from atom_jax.entrypoints.batch.prompting import Prompter, Prompting
from atom_jax.entrypoints.batch.reading import Reading, open_table

FRAME = pd.DataFrame(
    {"id": ["0007", "1.10", "NA"], "text": ["Café, “ok”; €5", 'two\r\n"lines"', " NULL "]}
)
ROWS = FRAME.to_dict("records")
CSV = FRAME.to_csv(index=False)


def read(path, content=None, column="text", **reading):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    table = open_table(path, [column], Reading(**reading))
    rows = list(table.rows(table.columns))
    assert len(rows) == table.count
    return rows


def written(tmp_path, source, suffix, outputs, guard=True):
    answers = iter([{"output": text} for text in outputs])
    table, path = open_table(source, ["text"], Reading()), tmp_path / f"out{suffix}"
    writing.write(path, suffix, table, {"output": str}, answers, guard)
    return path


SAVED = {
    "plain.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "utf-16.csv": CSV.encode("utf-16"),
    "no-mark.csv": CSV.encode("utf-16-be"),
    "windows.CSV": CSV.encode("cp1252"),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";", lineterminator="\r\n"),
    "title.csv": "Survey of 2024, part 1\nText,\n\n" + CSV,
    "empty-rows.csv": CSV.replace("\n1.10", "\n\n,\n1.10") + " , \n\n",
    "trailing.csv": FRAME.assign(**{" ": ""}).to_csv(index=False),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "list.json": FRAME.to_json(orient="records", indent=2, force_ascii=False).encode("utf-16"),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "list.jsonl": FRAME.to_json(orient="records", indent=2),
    "gaps.jsonl": "\ufeff" + FRAME.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n"),
    "typed.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    assert read(tmp_path / name, SAVED[name], column=" TEXT") == ROWS


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Read me"])
    sheet, day = book.create_sheet("Data"), datetime.datetime(2024, 1, 2)
    for row in (["Survey"], [], ["id", "Text ", "day"], [7, "a\nb", day], [], [1.5, 12]):
        sheet.append(row)
    sheet["A4"].number_format = "0000"
    book.save(path)
    expected = [{"id": "0007", "Text ": "a\nb", "day": day}, {"id": 1.5, "Text ": 12, "day": None}]
    assert read(path) == expected
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ValueError, match=r"'Data', 'Data Copy' all have that column. Pass --sheet"):
        read(path)
    assert read(path, sheet="Data") == expected


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\na, b\n\n""\nc\n', ["a, b", "", "c"]),
        ("a.csv", "kind,text\ntext,a\n", ["a"]),
        ("a.csv", ",text\n0,text\n", ["text"]),
        ("a.tsv", 'id\ttext\n1\t"Go," she said\n2\t"no\n', ['"Go," she said', '"no']),
        ("a.txt", "a, b\r\n\r\nc\x0cd\n\n \n", ["a, b", "", "c\x0cd"]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.jsonl", "[1, 2]", [[1, 2]]),
        ("a.jsonl", '[{"role": "user"}]', [[{"role": "user"}]]),
        ("a.jsonl", '[{"from": "human"}]\n[]', [[{"from": "human"}], []]),
        ("a.csv", "text\n" + "a" * 200_000 + "é", ["a" * 200_000 + "é"]),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_awkward_files(tmp_path, name, content, texts):
    assert [row["text"] for row in read(tmp_path / name, content.encode("cp1252"))] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id;body\n1;a\n", "no column 'text'. Its header has 'id', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,a, b\n', "Line 4 .* 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,ok\n2,"open\n3,a\n', "not CSV from line 3"),
        ("a.csv", "text,text\na,b\n", "several columns named 'text'"),
        ("a.csv", "text\né\n".encode() + b"\xe9\n", "Line 3 .* is not UTF-8, though other"),
        ("a.csv", "\n\n", "is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \'b\'}\n', "not JSON at line 3"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "not JSON at line 2"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-9], "is damaged"),
        ("a.parquet", SAVED["typed.parquet"][:-9], "not whole Parquet"),
        ("a.xlsx", CSV, "is no workbook"),
        ("a.xls", "", "Save it as .csv"),
    ],
    ids=lambda value: f"{value!s:.12}",
)
def test_a_file_that_cannot_be_read_for_sure_is_refused(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name, content)


def test_a_file_that_changes_under_a_job_is_noticed(tmp_path):
    (path := tmp_path / "a.csv").write_text(CSV)
    rows = open_table(path, ["text"], Reading()).rows(["text"])
    next(rows)
    path.write_text(CSV + "4,new\n")
    with pytest.raises(OSError, match="changed while it was in use"):
        next(rows)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=6)


@settings(max_examples=60)
@given(st.lists(VALUES, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_json_is_read_alike_wherever_its_blocks_end(values, block, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_BLOCK", block)
        stream = records._Stream(io.StringIO(json.dumps(values, indent=indent)), "a.json")
        assert (stream.peek(), list(stream.items())) == ("[", values)
        lines = io.StringIO("\n".join(json.dumps(value, indent=indent) for value in values))
        assert list(records._Stream(lines, "a.jsonl").one_after_another()) == values


CELLS = st.text('ab ,;\t|"\n\ré', min_size=1, max_size=6).filter(str.strip)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("id", "text"), *rows])
    found = read(tmp_path_factory.getbasetemp() / "any.csv", text.getvalue())
    assert [tuple(row.values()) for row in found] == rows


READERS = {
    ".csv": lambda path: pd.read_csv(path, dtype=str, keep_default_na=False),
    ".tsv": lambda path: pd.read_csv(path, dtype=str, keep_default_na=False, sep="\t"),
    ".json": lambda path: pd.read_json(path, dtype=False),
    ".jsonl": lambda path: pd.DataFrame(map(json.loads, path.read_text().splitlines())),
    ".parquet": pd.read_parquet,
}


@pytest.mark.parametrize("suffix", READERS)
def test_each_output_has_the_input_unchanged(tmp_path, suffix):
    (source := tmp_path / "a.csv").write_bytes(CSV.encode())
    outputs = ["a\rb", '"\t,\u2028', "é"]
    found = READERS[suffix](written(tmp_path, source, suffix, outputs))
    assert found.to_dict("records") == FRAME.assign(output=outputs).to_dict("records")


def test_parquet_keeps_its_types_and_json_gets_them(tmp_path):
    cells = {
        "text": pa.array(["a", None]).dictionary_encode(),
        "small": pa.array([1, None], "int8"),
    }
    cells |= {"when": pa.array([1, 2], "timestamp[ns]"), "sum": [decimal.Decimal("1.10"), None]}
    parquet.write_table(table := pa.table(cells), source := tmp_path / "a.parquet")
    found = parquet.read_table(written(tmp_path, source, ".parquet", "xy"))
    assert found.drop_columns("output").equals(table)
    first = json.loads(written(tmp_path, source, ".json", "xy").read_text())[0]
    assert (first["when"], first["sum"]) == ("1970-01-01 00:00:00.000000001", "1.10")

    rows = [{"text": "a", "n": 1, "odd": 1, "tags": ["x"], "big": 2**70}]
    rows += [{"text": "b", "odd": "0007", "tags": [], "late": True}]
    (source := tmp_path / "a.json").write_text(json.dumps(rows))
    found = parquet.read_table(written(tmp_path, source, ".parquet", "xy")).to_pydict()
    assert (found["n"], found["tags"], found["late"]) == ([1, None], [["x"], []], [None, True])
    assert (found["odd"], found["big"]) == (["1", "0007"], [str(2**70), None])
    again = json.loads(written(tmp_path, source, ".json", "xy").read_text())
    assert again == [row | {"output": text} for row, text in zip(rows, "xy", strict=True)]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_an_answer_like_a_formula_stays_text(tmp_path, suffix):
    risky, safe = ["=1+1", " +A1", "-2+3", "@SUM(A1)", "\tx", "\n=1"], ["-2.5", "a=b", ""]
    (source := tmp_path / "a.txt").write_text("=input\n" * 9)
    guarded = READERS[suffix](written(tmp_path, source, suffix, risky + safe))
    assert guarded.output.tolist() == [f"'{text}" for text in risky] + safe
    assert set(guarded.text) == {"=input"}
    raw = READERS[suffix](written(tmp_path, source, suffix, risky + safe, guard=False))
    assert raw.output.tolist() == risky + safe


def test_a_template_fills_columns_once_and_leaves_other_braces(caplog):
    template = '{"a": {"n": {ID}}} {} {other} \\boxed{{review text}} {Review_Text}'
    prompter = Prompter(Prompting(template=template), ["id", "Review Text"])
    filled = prompter({"id": 7, "Review Text": r"{id}\1"}, None, "Row")
    assert filled == r'{"a": {"n": 7}} {} {other} \boxed{{id}\1} {id}\1'
    assert "stay in braces: 'other'" in caplog.text
    with pytest.raises(ValueError, match="Row is blank"):
        prompter({"id": None, "Review Text": " "}, None, "Row")


@pytest.mark.parametrize(
    ("prompting", "message"),
    [
        ({}, "Pass --column or --template. There are 'id', 'Text', 'TEXT'"),
        ({"column": "text"}, "could be any of the columns 'Text', 'TEXT'"),
        ({"template": "{nothing}"}, "does not use a column"),
        ({"template": "{id}", "column": "Text"}, "does not use the column 'Text'"),
    ],
)
def test_a_prompt_that_is_unclear_is_refused(prompting, message):
    with pytest.raises(ValueError, match=message):
        Prompter(Prompting(**prompting), ["id", "Text", "TEXT"])
