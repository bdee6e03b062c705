"""A row reads the same from every format, however its file was saved."""

import bz2
import csv
import gzip
import io
import json
import random
import tracemalloc
from datetime import datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from nemo_rl.data import json_cursor, json_rows, row_store, tables
from nemo_rl.data import rows as rows_module
from nemo_rl.errors import UserError
from tests.unit.data.test_examples import load, pairs

PIECES = ["007", "1.10", "x", "é", "中", "😀", ", ", ";", "|", "\t", '"', "'", "\n", "\u2028", "\\", "{}", "[", "input"]
GOLDS = ["007", "1.10", "12345678901234567891", "NA", "2020-01-01", "1e5", "true", r"\frac{1}{2}", "(1, 2)", "35%"]


def table(rows, separator=",", cell=json.dumps):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows([list(rows[0]), *([v if isinstance(v, str) else cell(v) for v in row.values()] for row in rows)])
    return text.getvalue().encode()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(rows, schema=None):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows, schema), file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def in_every_format(rows):
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    cells = [list(rows[0]), *([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)]
    return {
        "a.jsonl": lines,
        "b.jsonl.gz": gzip.compress(lines),
        "c.jsonl.zst": pa.compress(lines, "zstd", asbytes=True),
        "list.json": json.dumps(rows, indent=1).encode("utf-8-sig"),
        "wrapped.json": json.dumps({"version": 1e-5, "tags": ["a"], "data": rows, "more": {}}).encode(),
        "jq.jsonl": "".join(json.dumps(row, indent=2) for row in rows).encode(),
        "a.csv": table(rows),
        "pandas.csv.bz2": bz2.compress(table(rows, ";", repr)),
        "a.tsv": table(rows, "\t"),
        "a.parquet": parquet(rows),
        "a.xlsx": workbook(cells),
    }


def made_up(rng, as_chat):
    """A row, and the messages, gold and tools that it stands for."""

    def text():
        return "".join(["q", *rng.choices(PIECES, k=rng.randrange(8))])

    gold, messages, tools = rng.choice(GOLDS), [{"role": "user", "content": text()}], []
    if not as_chat:
        return {"input": messages[0]["content"], "output": gold}, (messages, gold, None)
    if rng.random() < 0.5:
        name = rng.choice("fg")
        tools = [{"type": "function", "function": {"name": name, "parameters": {name: {"type": "string"}}}}]
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": name, "arguments": {name: text()}}}],
        }
        messages += [call, {"role": "tool", "content": text(), "name": name}]
    messages = [{"role": "system", "content": text()}] * rng.randrange(2) + messages
    written = [
        own | {"role": rng.choice([str, str.title])(own["role"]), "content": own["content"] or None} for own in messages
    ]
    return {"input": written, "output": gold, "tools": tools}, (messages, gold, tools or None)


@pytest.mark.parametrize("seed", range(4))
def test_a_row_reads_the_same_from_every_source(hub, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    sizes = [1, 7, 100, 5000]
    for module in (rows_module, json_rows, tables):
        monkeypatch.setattr(module, "BATCH_BYTES", rng.choice(sizes))
    monkeypatch.setattr(json_cursor, "_READ_AHEAD", rng.choice(sizes))
    rows, expected = zip(*(made_up(rng, as_chat=seed % 2) for _ in range(30)), strict=True)
    files = in_every_format(list(rows))
    for name, content in files.items():
        (folder := tmp_path / f"in_{name.replace('.', '_')}").mkdir()
        (folder / name).write_bytes(content)
    name = ["a.csv", "a.parquet", "b.jsonl.gz", "list.json"][seed]
    hub["me/rows"] = {name: files[name]}
    for source in [*tmp_path.glob("in_*/*"), *tmp_path.glob("in_*"), "me/rows"]:
        assert tuple((own.messages, own.gold, own.tools) for own in load(source).train) == expected, source


CLEAN = [{"input": "What is 2+2, then?", "output": "4"}, {"input": "b", "output": "5"}]
BODY = '"What is 2+2, then?",4\nb,5\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"Input, output\n{BODY}"),
        ("a.csv", f"Sums for week 3\n,\nExported,2024\ninput,output\n{BODY}"),
        ("a.csv", "sep=;\ninput;output\nWhat is 2+2, then?;4\nb;5\n"),
        ("a.csv", 'id, input, output\n1, "What is 2+2, then?", 4\n2, b, 5\n'),
        ("a.csv", 'id,input,output\n1, "What is 2+2, then?",4\n2,b,5'),
        ("a.csv", 'input,output\n"What is 2+2, then?",4\n\ufeff"input","output"\nb,5\n'),
        ("a.csv", ',input,output,\r0,"What is 2+2, then?",4,\r\r1,b,5\r'),
        ("a.jsonl", '{"Input": "What is 2+2, then?", "OUTPUT ": 4}\n\ufeff{"Input": "b", "OUTPUT ": 5, "x": NaN}'),
        ("a.jsonl", json.dumps(CLEAN)),
        ("a.json", json.dumps({"problems": CLEAN}, indent=2)),
        ("a.json", "\n".join(json.dumps({"data": [{"a": 1}]} | row) for row in CLEAN)),
        (
            "a.xlsx",
            workbook(
                [["Notes"]],
                [["Sums"], [], [None, "Input", "output"], [None, CLEAN[0]["input"], 4.0], [], [None, "b", 5]],
            ),
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:24],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert pairs(load(tmp_path / name)) == CLEAN


def test_a_place_counts_the_lines_that_are_not_rows_and_a_title_is_named(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text('Week 3\n\n,input,output\n7,"a\nb",1\n\n8,c,2\n')
    assert [(own.place, own.row["Unnamed: 0"]) for own in load(path).train] == [(f"{path}:4", "7"), (f"{path}:7", "8")]
    assert "above the header is not read: Week 3" in caplog.text


GOOD = b'{"input": "a", "output": "1"}\n'


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b"", "no rows"),
        ("a.csv", b"", "no rows"),
        ("a.csv", b"input,output\n", "no rows"),
        ("a.json", b"[]", "no rows"),
        ("a.jsonl", GOOD + b'\n{"input": ', "a.jsonl:3: not valid JSON"),
        ("a.json", b"[\n" + GOOD + GOOD + b"]", "a.json:3: not valid JSON"),
        ("a.json", b"[\n" + GOOD, "a.json:3: not valid JSON"),
        ("a.jsonl", GOOD + b"[1]", "a.jsonl:2: not an object"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", GOOD + b'{"input": "b", "x": ' + b"[" * 300 + b"]" * 300 + b"}", "a.jsonl:2: it is nested too"),
        ("a.jsonl", GOOD + b'{"input": "b", "x": ' + b"1" * 5000 + b"}", "a.jsonl:2: .* number is too long"),
        (
            "a.jsonl",
            GOOD * 30 + b'{"input": "abc \\ud83d", "output": "1"}\n' + GOOD * 50_000,
            "a.jsonl:31: .*surrogate",
        ),
        ("a.json", b'[{"input": "a", "output": "1", "x": [{"\\udc00": 1}]}]', "a.json, row 1: .*surrogate"),
        ("a.csv", table([{"input": [{"role": "user", "content": "\ud83d"}], "output": "1"}]), "a.csv:2: .*surrogate"),
        ("a.jsonl", b'{"q": "a"}', "no column input, only q"),
        ("a.csv", b"Week 3\nq;a\nx, y;1\n", "a.csv:2: there is no column input, only q, a"),
        ("a.json", b'{"data": [{"q": "a"}]}', "no column input, only q"),
        ("a.json", json.dumps({"train": CLEAN, "test": CLEAN}).encode(), "rows under train, test"),
        ("a.jsonl", b'{"input": "a", "answer": "1"}', "output_key"),
        ("a.jsonl", GOOD + b'{"input": " ", "output": "1"}', "a.jsonl:2: the prompt is empty"),
        ("a.jsonl", b'{"input": NaN, "output": "1"}', "the prompt is empty"),
        ("a.jsonl", b'{"input": {"a": 1}, "output": "1"}', "neither text nor messages"),
        ("a.csv", b"input,output\na,1,000\n", "a.csv:2: .* cell 3, '000', is under no column's name"),
        ("a.csv", b"input,,output\na,b,1\n", "a.csv:2: .* cell 2, 'b', is under no column's name"),
        ("a.csv", b"input,output\na,1\noutput,input\n2,b\n", "a.csv:3: .* another order"),
        ("a.csv", b'input,output\n"a,1\n', "not a valid table"),
        ("a.csv", b"input,output\n\xe9,1\n", "UTF-8"),
        ("a.jsonl.gz", gzip.compress(GOOD * 9)[:-12], "cannot be read"),
        (
            "a.parquet",
            parquet([{"input": "a", "at": 1 << 62}], pa.schema({"input": pa.string(), "at": pa.timestamp("us")})),
            "column at cannot be read",
        ),
        ("a.parquet", b"no", "not a valid Parquet"),
        ("a.xlsx", b"no", "not a valid workbook"),
        ("a.xlsx", workbook([["input"], ["a"]], [["input"], ["b"]]), "rows in the sheets Sheet1, Sheet2"),
        ("a.xls", b"no", "format is unknown"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:24],
)
def test_a_bad_file_names_its_row(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=expected):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl", '{"input": "a"}\n{"input": "@"}'), ("a.json", '[{"input": "@"}]'), ("a.csv", "input\n@")],
)
def test_limits_on_size(tmp_path, monkeypatch, name, text):
    (path := tmp_path / name).write_text(text.replace("@", "a" * 3_000_000))
    monkeypatch.setattr(row_store, "MAX_BYTES", 100_000)
    with pytest.raises(UserError, match="Set max_samples"):
        load(path)
    for module in (rows_module, json_cursor, tables):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 2_000_000)
    with pytest.raises(UserError, match="a row has over"):
        load(path)


@pytest.mark.parametrize(
    ("kind", "stored", "gold"),
    [
        (pa.float32(), 1234.56, "1234.56"),
        (pa.float32(), 1e-7, "0.0000001"),
        (pa.decimal128(12, 9), Decimal("1E-9"), "0.000000001"),
        (pa.uint64(), 12345678901234567891, "12345678901234567891"),
        (pa.binary(), b"4", "4"),
        (pa.dictionary(pa.int8(), pa.string()), "07", "07"),
    ],
    ids=str,
)
def test_a_typed_gold_reads_as_it_was_written(tmp_path, kind, stored, gold):
    schema = pa.schema({"input": pa.string(), "output": kind, "more": pa.struct({"gold": kind})})
    (path := tmp_path / "a.parquet").write_bytes(
        parquet([{"input": "q", "output": stored, "more": {"gold": stored}}], schema)
    )
    assert load(path).train[0].gold == load(path, output_key="more.gold").train[0].gold == gold


def test_arrows_json_type_is_decoded(tmp_path):
    chat = [{"role": "user", "content": "q"}]
    column = pa.ListArray.from_arrays([0, 1], pa.array([json.dumps(chat[0])], pa.json_()))
    pyarrow.parquet.write_table(pa.table({"input": column, "output": ["1"]}), path := tmp_path / "a.parquet")
    assert load(path).train[0].messages == chat


def test_a_workbooks_cell_keeps_its_percent_sign_and_its_leading_zeros(tmp_path):
    book, cells = (
        openpyxl.Workbook(),
        [(0.35, "0%"), (7, "000"), (0.1 + 0.2, "General"), (datetime(2020, 1, 2), "d-mmm")],
    )
    book.active.append(["input", "output"])
    for number, (value, shown) in enumerate(cells, start=2):
        book.active.append([f"q{number}", value])
        book.active.cell(number, 2).number_format = shown
    book.save(path := tmp_path / "a.xlsx")
    assert [own.gold for own in load(path).train] == ["35%", "007", "0.3", "2020-01-02"]


def test_rows_are_not_held_in_memory_and_outlive_their_file(tmp_path):
    path, count = tmp_path / "a.jsonl", 20_000
    path.write_text("".join(json.dumps({"input": f"{n} {'x' * 500}", "output": str(n)}) + "\n" for n in range(count)))
    load(path, max_samples=2, split_validation_size=0.1)  # for its imports
    tracemalloc.start()
    splits = load(path, split_validation_size=0.1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.write_text("")
    assert peak < 150 * count and len(splits.train) == 0.9 * count
    examples = [splits.train[index] for index in range(len(splits.train))[::-97]]
    assert all(example.messages[0]["content"].split()[0] == example.gold for example in examples)
