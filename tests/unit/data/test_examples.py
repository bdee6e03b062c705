import csv
import json

import datasets
import pyarrow.parquet
import pytest

from nemo_rl.data.examples import load_examples
from nemo_rl.errors import UserError
from tests.support.recipes import tiny

ROWS = [
    {"input": 'Is {x} in ${HOME}, "a;b"?\u2028\nNext', "output": "007"},
    {"input": "2020-01-01", "output": "NA"},
    {"input": "é {} 中", "output": "1,000"},
]


BASE = tiny("grpo.seed=0")


def load(path=None, envs=("math",), validation=None, **source):
    train = source | ({"data_path": str(path)} if path else {})
    env = {"math": {} if envs else {"reward": "mine.reward"}}
    return load_examples(BASE.changed({"data.train": train, "data.validation": validation, "env": env}))


def said(splits):
    return " ".join(warning.cause for warning in splits.warnings())


def pairs(splits):
    return [{"input": example.messages[-1]["content"], "output": example.gold} for example in splits.train]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_json_reads_exactly(tmp_path, encoding, newline):
    lines = (newline * 2).join(json.dumps(row, ensure_ascii=False) for row in ROWS)
    for name, text in (("a.jsonl", lines), ("lines.json", lines), ("list.JSON", json.dumps(ROWS, indent=1))):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert pairs(load(tmp_path / name)) == ROWS


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_spreadsheets_table_reads_exactly(tmp_path, separator):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [[], ["input", " output ", ""], *([*row.values(), ""] for row in ROWS), ["", "", ""]]
        csv.writer(file, delimiter=separator).writerows(rows)
    assert pairs(load(tmp_path / "a.csv")) == ROWS


def test_parquet_reads_exactly(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert pairs(load(tmp_path / "a.parquet")) == ROWS


def test_golds_of_any_type_become_text(tmp_path):
    rows = [{"input": str(gold), "output": gold} for gold in (0, 12, 1e-5, "x\n#### -1,200")]
    assert [row["output"] for row in pairs(load(write_lines(tmp_path / "a.jsonl", rows)))] == [
        "0",
        "12",
        "0.00001",
        "-1,200",
    ]


def test_empty_golds_are_named_and_never_rewarded(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [ROWS[0], {"input": "a", "output": ""}, {"input": "b", "output": None}])
    assert len(load(path).train) == 1 and f"{path}:2, {path}:3" in said(load(path))
    assert [example.gold for example in load(path, envs=()).train] == ["007", None, None]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b"", "no rows"),
        ("a.csv", b"input,output\n", "no rows"),
        ("a.jsonl", b'{"input": "a", "output": "1"}\n\n{"input": ', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", b"[1]", "a.jsonl:1: not an object"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"q": "a"}', "no column input, only q"),
        ("a.jsonl", b'{"input": "a", "answer": "1"}', "output_key"),
        ("a.jsonl", b'{"input": " ", "output": "1"}', "a.jsonl:1: the prompt is empty"),
        ("a.jsonl", b'{"input": {"a": 1}, "output": "1"}', "neither text nor messages"),
        ("a.csv", b"input,output\na,1,000\n", "a.csv:2: not a valid table: 3 cells"),
        ("a.csv", b'input,output\n"a,1\n', "not a valid table"),
        ("a.csv", b"input,output\n\xe9,1\n", "UTF-8"),
        ("a.parquet", b"no", "not a valid Parquet"),
        ("a.xlsx", b"no", "format is unknown"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_its_row(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=expected):
        load(tmp_path / name)


def test_prompt_files_and_worked_examples(tmp_path):
    (tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbf\\boxed{{}} {name}:\r\n{}")
    (tmp_path / "s.txt").write_text("Be {brief}.")
    files = {"prompt_file": str(tmp_path / "p.txt"), "system_prompt_file": str(tmp_path / "s.txt")}
    first, _ = load(write_lines(tmp_path / "a.jsonl", ROWS), num_shots=1, **files).train
    lead = "\\boxed{} {name}:\n"
    assert [(message["role"], message["content"]) for message in first.messages] == [
        ("system", "Be {brief}."),
        ("user", lead + ROWS[0]["input"]),
        ("assistant", "007"),
        ("user", lead + ROWS[1]["input"]),
    ]
    (tmp_path / "p.txt").write_text("\\boxed{} {}")
    with pytest.raises(UserError, match="2 places"):
        load(tmp_path / "a.jsonl", **files)


def test_a_last_assistant_message_is_the_gold(tmp_path):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "4"}]
    (example,) = load(write_lines(tmp_path / "a.jsonl", [{"messages": chat, "level": 3}])).train
    assert (example.messages, example.gold, example.row["level"]) == (chat[:1], "4", 3)


def test_duplicates_are_reported_and_never_straddle_the_split(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"input": f"q{i % 10}", "output": "1"} for i in range(100)])
    splits = load(path, split_validation_size=0.2)
    assert (len(splits.train), len(splits.validation)) == (80, 2) and "72 training rows repeat" in said(splits)
    assert not {e.identity for e in splits.train} & {e.identity for e in splits.validation}
    assert "100 validation prompts are training prompts too" in said(load(path, validation={"data_path": str(path)}))


CHAT = {"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": "4", "style": "rule"}}


@pytest.mark.parametrize(
    ("name", "row", "asked"),
    [
        ("GSM8K", {"question": "q", "answer": "2+2\n#### 4"}, ("openai/gsm8k", "main", "train")),
        ("DAPOMath17K", CHAT, ("BytedTsinghua-SIA/DAPO-Math-17k", None, "train")),
        ("DAPOMathAIME2024", CHAT, ("BytedTsinghua-SIA/AIME-2024", None, "train")),
        ("DeepScaler", {"problem": "q", "answer": "4"}, ("agentica-org/DeepScaleR-Preview-Dataset", None, "train")),
        ("AIME2024", {"problem": "q", "answer": "4"}, ("HuggingFaceH4/aime_2024", None, "train")),
    ],
)
def test_a_named_data_set(monkeypatch, name, row, asked):
    """The Hub is out of reach, so a data set of its shape stands in."""
    hub = {asked: datasets.Dataset.from_list([row])}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    assert pairs(load(dataset_name=name)) == [{"input": "q", "output": "4"}]


@pytest.mark.parametrize(("name", "for_validation"), [("DAPOMath17K", 3), ("DAPOMathAIME2024", 12)])
def test_dapos_copies_are_left_out_but_for_aimes_in_validation(monkeypatch, name, for_validation):
    rows = [CHAT | {"prompt": [{"role": "user", "content": text}]} for text in "abc"]
    copies = [row | {"extra_info": {"index": f"{copy}-{n}"}} for copy in range(4) for n, row in enumerate(rows)]
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: datasets.Dataset.from_list(copies))
    splits = load(dataset_name=name, max_samples=5, validation={"dataset_name": name})
    assert [row["input"] for row in pairs(splits)] == ["a", "b", "c"] and len(splits.validation) == for_validation


def test_gsm8k(shared_data):
    golds = [example.gold for example in load(shared_data / "gsm8k" / "train.jsonl", dataset_name="GSM8K").train]
    assert len(golds) == 7473 and all(gold.replace(",", "").lstrip("-").isdigit() for gold in golds)


def test_held_out_sums_are_unseen_in_either_order():
    splits = load(dataset_name="Sums", split_validation_size=0.2)
    train, held_out = (
        {frozenset(e.row["input"][8:-1].split(" + ")) for e in part} for part in (splits.train, splits.validation)
    )
    assert len(held_out) == 87 and not train & held_out
