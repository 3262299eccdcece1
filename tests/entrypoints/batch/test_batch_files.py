"""Reading and writing tables, with no model. The files come from pandas, openpyxl and pyarrow."""

import csv
import datetime
import decimal
import gzip
import io
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape
from pyarrow import parquet

from atom_jax.entrypoints.batch import number_formats, records, workbook_output, writing
from atom_jax.entrypoints.batch.prompting import Prompter, Prompting
from atom_jax.entrypoints.batch.reading import Reading, open_table
from atom_jax.entrypoints.batch.templates import Template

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


def prompt_of(prompter, row):
    return prompter(row, None, 1000, "Row")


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
    "margin.csv": FRAME.assign(margin="")[["margin", "id", "text"]].to_csv(index=False)[6:],
    "fenced.csv": f"```csv\n{CSV}```\n",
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
    sheet, day = book.create_sheet("Data"), datetime.date(2024, 1, 2)
    for row in (["Text"], [], ["id", "Text ", "day"], [7, "a\nb", day], [], [1.5, 12]):
        sheet.append(row)
    sheet["A4"].number_format = "0000"
    book.save(path)
    expected = [
        {"id": "0007", "Text ": "a\nb", "day": "2024-01-02"},
        {"id": 1.5, "Text ": 12, "day": None},
    ]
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
        ("a.csv", "text\na\nText; then call\nb\n", ["a", "Text; then call", "b"]),
        ("a.csv", "text\na\nText, then call\nb\n", ["a", "Text, then call", "b"]),
        ("a.csv", "text\na\ntext|b\n", ["a", "text|b"]),
        ("a.csv", "id,text\n1,a;text;b;c\n", ["a;text;b;c"]),
        ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("a.csv", 'id,text\n1,"Dear Sir\nThanks, Ann"\n', ["Dear Sir\nThanks, Ann"]),
        ("a.tsv", 'id\ttext\n1\t"if a:\n\tb()"\n', ["if a:\n\tb()"]),
        ("a.csv", "id,text\n1,a\0b\n", ["a\0b"]),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_awkward_files(tmp_path, name, content, texts):
    assert [[*row.values()][-1] for row in read(tmp_path / name, content)] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id;body\n1;a\n", "no column 'text'. Its header has 'id', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,a, b\n', "Line 4 .* 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,ok\n2,"open\n3,a\n', "not CSV from line 3"),
        ("a.csv", "text,text\na,b\n", "several columns named 'text'"),
        ("a.csv", b"text\n" + "é\n".encode() * 9000 + b"\xe9\n", "Line 9002 .* not utf-8"),
        ("a.csv", "Text\nid,text\n1,a\n", "Line 1 and line 2 .* could each be the header"),
        ("a.tsv", 'id\ttext\n1\t"a\nb"\n2\t"cut', "not CSV from line 4"),
        ("a.jsonl", '{}\n{"text": ' + "[" * 400 + "]" * 400 + "}", "line 2: it is nested more"),
        ("a.jsonl", '{"text": ' + "1" * 5000 + "}", "line 1: a number has thousands"),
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


@pytest.mark.parametrize("rows_before", [0, 30_000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Привет мир"),
        ("gbk", "这个产品很好用"),
        ("cp1250", "Příliš žluťoučký kůň"),
        ("mac_roman", "Café crème à Paris"),
        ("shift_jis", "こんにちは世界"),
        ("cp1252", "François a dit “très bien” à son hôtel préféré"),
        ("cp1252", "I don\u2019t like it"),
        ("cp1252", "A naïve résumé"),
        ("utf-8", "<meta charset='koi8-r'> é"),
        ("utf-16-le", "上 é"),
    ],
)
def test_text_is_read_in_its_encoding_however_late_that_shows(
    tmp_path, encoding, text, rows_before
):
    content = "id;text\n" + "1;plain text\n" * rows_before + f"2;{text}\n"
    (path := tmp_path / "a.csv").write_bytes(content.encode(encoding))
    *_, last = open_table(path, ["text"], Reading()).rows(["text"])
    assert last["text"] == text


def test_one_stray_byte_does_not_garble_a_utf8_file(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("text\nGrüße aus Köln\n".encode() + b"caf\xe9\n")
    with pytest.raises(ValueError, match=r"Line 3 .* is not utf-8"):
        open_table(path, ["text"], Reading())


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_a_stray_quote_swallows_no_rows(tmp_path, name, delimiter):
    texts = ['"Best TV ever', "good", 'The screen is 55"', "ok"]
    lines = [f"id{delimiter}text", *(f"{i}{delimiter}{text}" for i, text in enumerate(texts))]
    with pytest.raises(ValueError, match=r'quote \("\) opens on line 2 .* closes on line 4'):
        read(tmp_path / name, "\n".join(lines))
    assert [row["text"] for row in read(tmp_path / name, quotes=False)] == texts
    assert len(read(tmp_path / name, quotes=True)) == 2


@pytest.mark.parametrize(
    ("name", "content", "rows", "skipped"),
    [
        ("a.csv", "Survey\n\nid,text\n1,a\n,\n\n2,b\n", 2, 4),
        ("a.csv", "text\na\n\nb\n", 2, 1),
        ("a.jsonl", '\n{"text": 1}\n \n{"text":\n2}\n\n', 2, 3),
        ("a.txt", "a\n\nb\n\n", 3, 1),
    ],
)
def test_lines_that_are_no_rows_are_counted(tmp_path, name, content, rows, skipped):
    (tmp_path / name).write_text(content)
    table = open_table(tmp_path / name, ["text"], Reading())
    assert (table.count, table.skipped) == (rows, skipped)


def workbook(path, rows, stored=None):
    """`stored` replaces pieces of the sheet's XML, since openpyxl stores no formula's result."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            part = source.read(name).decode().replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
            for old, new in (stored or {}).items():
                part = part.replace(old, new)
            target.writestr(name, part)
    return open_table(path, ["text"], Reading())


def test_empty_cells_of_a_sheet_with_one_column_are_counted(tmp_path):
    table = workbook(tmp_path / "a.xlsx", [["text"], ["a"], [], [None], ["b_x0009_c"]])
    assert (list(table.rows(["text"])), table.skipped) == ([{"text": "a"}, {"text": "b\tc"}], 2)


def test_an_archive_with_no_workbook_in_it_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"a\.xlsx is damaged"):
        workbook(tmp_path / "a.xlsx", [["text"]], {"sheet.main+xml": "other+xml"})


def test_a_cell_with_no_value_fails_only_the_prompts_that_use_it(tmp_path):
    cells = ["=1+1", "#N/A", "=2+2", "=3+3", '=""']
    stored = {"2+2</f><v>": "2+2</f><v>0", "3+3</f><v>": "3+3</f><v>6", '"B6"': '"B6" t="str"'}
    table = workbook(tmp_path / "a.xlsx", [["text", "n"], *(["a", c] for c in cells)], stored)
    rows = list(table.rows(table.columns))
    both = Prompter(Prompting(template="{text}:{n}"), table.columns)
    causes = r"B2 is the formula =1\+1, whose value is not stored", "B3 is the error #N/A", "B4 is"
    for row, cause in zip(rows, causes, strict=False):
        with pytest.raises(ValueError, match=f"no value in 'n': cell {cause}"):
            prompt_of(both, row)
        assert prompt_of(Prompter(Prompting("text"), table.columns), row) == "a"
    assert [prompt_of(both, row) for row in rows[3:]] == ["a:6", "a:"]


WHEN = datetime.datetime(2024, 3, 4, 13, 5, 9)
ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (2134, "00000-0000", "00000-2134"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (7, '"ID-"000', "ID-007"),
        (123456789, r"00\.00\.00\.000", "12.34.56.789"),
        (0.15, "0%", "15%"),
        (1.005, "0.00", "1.01"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$-"),
        (-1234.5, r"#,##0.00\ [$€-407]", "-1,234.50 €"),
        (12_200_000, '0.0,,"M"', "12.2M"),
        (5, 'General" kg"', "5 kg"),
        (WHEN, "yyyy-mm-dd", "2024-03-04"),
        (WHEN, "DD.MM.YYYY HH:MM", "04.03.2024 13:05"),
        (WHEN, r"[$-F800]dddd\,\ mmmm\ d\,\ yyyy", "Monday, March 4, 2024"),
        (WHEN.time(), "h:mm:ss AM/PM", "1:05:09 PM"),
        (datetime.timedelta(hours=26), "[hh]:mm:ss", "26:00:00"),
        (WHEN, "mm-dd-yy", "2024-03-04"),  # the short date, whose order is the reader's own
        (1234567890123456, "General", 1234567890123456),
        (12345.6, "0.00E+00", 12345.6),
        (5, ";;;", 5),
    ],
)
def test_a_cell_is_what_its_format_shows(value, number_format, text):
    assert number_formats.shown(value, number_format) == text


FORMATS = st.lists(st.sampled_from([*'0#?.,%;"\\_*/ @ymdhse[]', "[h]", "[>5]", "AM/PM", "General"]))
MOMENTS = st.datetimes() | st.dates() | st.times() | st.timedeltas()


@given(st.integers() | st.floats() | MOMENTS, FORMATS.map("".join))
def test_no_format_loses_a_cell(value, number_format):
    found = number_formats.shown(value, number_format)
    assert found is value or found.strip()


def test_bytes_are_read_and_written_as_text(tmp_path):
    messages = [{"role": b"user", "content": "é".encode()}]
    # Left to infer the type, pyarrow 18 would sort the fields.
    chat = pa.list_(pa.struct([("role", pa.binary()), ("content", pa.binary())]))
    cells = {"text": ["é".encode(), b"\xff"], "chat": pa.array([messages, None], chat)}
    parquet.write_table(pa.table(cells), source := tmp_path / "a.parquet")
    good, bad = read(source)
    prompter = Prompter(Prompting(template="{text} {chat}"), list(cells))
    assert prompt_of(prompter, good) == 'é [{"role": "user", "content": "é"}]'
    with pytest.raises(ValueError, match="bytes in 'text' that are not UTF-8"):
        prompt_of(prompter, bad)
    assert READERS[".csv"](written(tmp_path, source, ".csv", "xy")).text.tolist() == ["é", "/w=="]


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
    path = tmp_path_factory.getbasetemp() / "any.csv"
    try:
        found = read(path, text.getvalue())
    except ValueError as error:
        assert "pass --quotes" in str(error)
        found = read(path, quotes=True)
    assert [tuple(row.values()) for row in found] == rows


PIECES = st.sampled_from(["text", "a", "1", " ", ",", ";", "\t", '"', "\n", "\r\n"])


@given(st.lists(PIECES, max_size=25).map("".join), st.sampled_from(["any.csv", "any.tsv"]))
def test_any_text_is_refused_by_name_or_has_every_line_accounted_for(tmp_path_factory, text, name):
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(text.encode())
    try:
        table = open_table(path, ["text"], Reading())
    except ValueError as error:
        assert name in str(error)
        return
    assert len(list(table.rows(table.columns))) == table.count
    lines = table.skipped + 1 + table.count
    assert lines == len(text.splitlines()) or ('"' in text and lines < len(text.splitlines()))


READERS = {
    ".csv": lambda path: pd.read_csv(path, dtype=str, keep_default_na=False),
    ".tsv": lambda path: pd.read_csv(path, dtype=str, keep_default_na=False, sep="\t"),
    ".json": lambda path: pd.read_json(path, dtype=False),
    ".jsonl": lambda path: pd.DataFrame(map(json.loads, path.read_text().splitlines())),
    ".parquet": pd.read_parquet,
    ".xlsx": lambda path: pd.read_excel(path, dtype=str, keep_default_na=False).map(unescape),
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


@pytest.mark.parametrize(
    ("last", "expected"),
    [(float("nan"), [2**60 + 1, None]), (0.5, [str(2**60 + 1), "0.5"])],
)
def test_a_late_cell_of_another_type_changes_no_id_in_parquet(tmp_path, last, expected):
    rows = [{"text": "a", "id": cell} for cell in [2**60 + 1] * 1024 + [last]]
    (source := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = parquet.read_table(written(tmp_path, source, ".parquet", "x" * len(rows)))
    assert found["id"].to_pylist()[-2:] == expected


@pytest.mark.parametrize("cell", [[0.5, True], {"a": [0.5, True]}])
def test_a_truth_value_among_numbers_becomes_no_number_in_parquet(tmp_path, cell):
    (source := tmp_path / "a.jsonl").write_text(json.dumps({"text": cell}))
    found = parquet.read_table(written(tmp_path, source, ".parquet", "x"))
    assert found["text"].to_pylist() == [json.dumps(cell)]


ANY_TEXT = st.text(st.sampled_from("a=\ud800\0\r_é"), max_size=3)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ANY_TEXT, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=15)
@given(st.lists(st.tuples(ANY_TEXT, ANY_JSON), min_size=1, max_size=3), ANY_TEXT)
@example([("\ud800", {"a": "\ud83d"}), ("\ud800", "a\ud800")], "\ud800")
@example([("a", json.loads("[" * 120 + "]" * 120))], "a")
def test_any_json_can_be_written_in_any_format(tmp_path_factory, cells, answer):
    folder = tmp_path_factory.getbasetemp()
    rows = [{"text": "a", name: value} for name, value in cells]
    (source := folder / "any.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for suffix in writing.SUFFIXES:
        output = written(folder, source, suffix, [answer] * len(rows))
        assert [row["text"] for row in read(output, **QUOTED.get(suffix, {}))] == ["a"] * len(rows)


QUOTED = {".csv": {"quotes": True}, ".tsv": {"quotes": True}}
RISKY = ["=1+1", " +A1", "-2+3", "@SUM(A1)", "\tx", "\n=1", "-1e3+A1"]
NUMBERS = ["-2.5", "-5%", "-1e-3", "+1,234.50", "-.5", "-$5"]


@pytest.fixture
def formulas(tmp_path):
    rows = [{"text": text, "=name": -1} for text in RISKY + NUMBERS]
    (source := tmp_path / "a.json").write_text(json.dumps(rows))
    return source


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_no_cell_runs_as_a_formula_and_numbers_stay(tmp_path, formulas, suffix):
    guarded = READERS[suffix](written(tmp_path, formulas, suffix, RISKY + NUMBERS))
    assert guarded.output.tolist() == guarded.text.tolist() == [f"'{t}" for t in RISKY] + NUMBERS
    assert set(guarded["'=name"]) == {"-1"}
    raw = READERS[suffix](written(tmp_path, formulas, suffix, RISKY + NUMBERS, guard=False))
    assert raw.output.tolist() == raw.text.tolist() == RISKY + NUMBERS


def test_a_workbook_holds_text_as_text(tmp_path, formulas):
    answers = ["#N/A", "\0_x0041_\r", *(RISKY + NUMBERS)[2:]]
    header, *rows = openpyxl.load_workbook(written(tmp_path, formulas, ".xlsx", answers)).active
    assert [cell.data_type for cell in header] == ["s"] * 3
    assert {tuple(cell.data_type for cell in row) for row in rows} == {("s", "n", "s")}
    assert [row[0].value for row in rows] == RISKY + NUMBERS
    assert [unescape(row[2].value) for row in rows] == answers


def test_a_cell_too_long_for_a_workbook_is_not_cut(tmp_path):
    (source := tmp_path / "a.txt").write_text("a\n" + "b" * 32_768)
    with pytest.raises(ValueError, match=r"Row 2 has 32,768 characters in 'text'.*Write \.csv"):
        workbook_output.check_fits(open_table(source, [], Reading()), 5)


def test_a_template_fills_columns_once_and_leaves_other_braces():
    template = '{"a": {"n": {ID}}} {} {{other}} \\frac{a}{b} \\boxed{{review text}} {Review_Text}'
    prompter = Prompter(Prompting(template=template), ["id", "Review Text"])
    filled = prompt_of(prompter, {"id": 7, "Review Text": r"{id}\1"})
    assert filled == r'{"a": {"n": 7}} {} {other} \frac{a}{b} \boxed{{id}\1} {id}\1'
    with pytest.raises(ValueError, match="Row is blank"):
        prompt_of(prompter, {"id": None, "Review Text": " "})


@given(st.lists(st.text('{}"\\: \n,', max_size=4), min_size=1, max_size=5), st.text())
def test_a_template_changes_nothing_but_its_fields(others, cell):
    template = Template("{text}".join(others), ["text"])
    template.check_fields()
    assert template.fill({"text": cell}) == cell.join(others)


@pytest.mark.parametrize(
    ("prompting", "message"),
    [
        ({}, "Pass --column or --template. There are 'id', 'Text', 'TEXT'"),
        ({"column": "text"}, "could be any of the columns 'Text', 'TEXT'"),
        ({"template": "{id} {title}"}, "has {title}, which is no column. Choose from 'id'"),
        ({"template": "{id}{texts}"}, "has {texts}, which is no column"),
        ({"template": "{nothing}"}, "does not use a column"),
        ({"template": "{id}", "column": "Text"}, "does not use the column 'Text'"),
    ],
)
def test_a_prompt_that_is_unclear_is_refused(prompting, message):
    with pytest.raises(ValueError, match=message):
        Prompter(Prompting(**prompting), ["id", "Text", "TEXT"])
