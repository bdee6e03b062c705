import csv
import json
import random

import pyarrow.parquet
import pytest

from nemo_rl.data import repeats
from nemo_rl.data.examples import load_examples
from nemo_rl.errors import UserError
from tests.support.recipes import tiny

ROWS = [
    {"input": 'Is {x} in ${HOME}, "a;b"?\u2028\nNext', "output": "007"},
    {"input": "2020-01-01", "output": "NA"},
    {"input": "é {} 中", "output": "1,000,000"},
]


BASE = tiny("grpo.seed=0")


def configured(path=None, envs=("math",), validation=None, **source):
    train = source | ({"data_path": str(path)} if path else {})
    env = {"math": {} if envs else {"reward": "mine.reward"}}
    return BASE.changed({"data.train": train, "data.validation": validation, "env": env})


def load(*arguments, **options):
    return load_examples(configured(*arguments, **options))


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
    "gold", ["proof", "notfound", "#N/A", "nan", " NaN ", "#DIV/0!", "#NV", "#WERT!", "x\n#### Proof", ["4"]]
)
def test_a_gold_that_is_no_answer_is_named_and_left_out_of_math(tmp_path, gold):
    path = write_lines(tmp_path / "a.jsonl", [ROWS[0], {"input": "a", "output": gold}, {"input": "b", "output": "Na"}])
    assert [own.gold for own in load(path).train] == ["007", "Na"] and f"are left out: {path}:2." in said(load(path))
    assert len(load(path, envs=()).train) == 3


def test_decimal_commas_are_read_beside_semicolons_and_what_is_ambiguous_is_named(tmp_path):
    golds = ["2,5", "-0,125", "1.234,5", "1.000.000", "12,5%", "3.14", "(2,5)", "1,2,3", "1,000", "1.200"]
    (path := tmp_path / "a.csv").write_text("input;output\n" + "".join(f"q{gold};{gold}\n" for gold in golds))
    assert [own.gold for own in load(path).train] == ["2.5", "-0.125", "1234.5", "1000000", "12.5%", *golds[5:8]]
    assert f"are left out: {path}:10, {path}:11." in said(load(path))
    assert [own.gold for own in load(path, envs=()).train] == golds
    path.write_text("input;output\nq;3.142\n")
    assert load(path).train[0].gold == "3.142"


def test_a_gold_column_that_the_recipe_names_must_exist_for_any_reward(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"input": "q", "solution": "1"}, {"input": "r", "solution": ""}])
    with pytest.raises(UserError, match=r"gold answer in soluton\. Columns: input, solution"):
        load(path, envs=(), output_key="soluton")
    assert len(load(path, envs=()).faults["rows_without_gold"]) == 2
    assert not said(load(path, envs=())) and not said(load(path, envs=(), output_key=None))
    assert f"no gold answer, unlike the rest: {path}:2." in said(load(path, envs=(), output_key="solution"))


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


@pytest.mark.parametrize("seed", range(8))
def test_a_seed_holds_out_the_rows_that_stored_checkpoints_count_on(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(repeats, "_AT_ONCE", 16)
    rng = random.Random(seed)
    prompts, share = [f"q{rng.randrange(30 * 4**seed)}" for _ in range(200)], rng.choice([0.02, 0.2, 0.7])
    path = write_lines(tmp_path / "a.jsonl", [{"input": prompt, "output": n} for n, prompt in enumerate(prompts)])
    splits = load(path, split_validation_size=share, seed=seed)
    last = {prompt: n for n, prompt in enumerate(prompts)}
    held_out = random.Random(seed).sample(list(last), max(1, round(len(last) * share)))
    kept = [n for n, prompt in enumerate(prompts) if prompt not in held_out]
    assert [int(own.gold) for own in splits.validation] == [last[prompt] for prompt in held_out]
    assert [int(own.gold) for own in splits.train] == kept
    assert [int(own.gold) for own in splits.faults["duplicates"]] == [n for n in kept if prompts[n] in prompts[:n]]


def test_validation_prompts_are_taken_out_of_training_however_they_are_dressed(tmp_path):
    (tmp_path / "p.txt").write_text("Solve: {}")
    path = write_lines(tmp_path / "a.jsonl", [{"input": prompt, "output": "1"} for prompt in "abca"])
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]
    other = write_lines(tmp_path / "v.jsonl", [{"messages": chat, "output": "1"}])
    splits = load(path, weight=1, validation={"data_path": str(other), "prompt_file": str(tmp_path / "p.txt")})
    assert [row["input"] for row in pairs(splits)] == ["b", "c"] and splits.mix[0].rows == 2
    assert f"2 training rows have a validation prompt, and are left out: {path}:1, {path}:4." in said(splits)
    with pytest.raises(UserError, match="Each of its prompts is a validation prompt too"):
        load(path, validation={"data_path": str(path)})


def test_a_games_rows_may_share_their_opening_words(tmp_path):
    train, held_out = (
        write_lines(tmp_path / f"{secrets}.jsonl", [{"input": "Guess.", "secret": own} for own in secrets])
        for secrets in ("abc", "cd")
    )
    config = configured(train, validation={"data_path": str(held_out)}).changed({"env": {"math": {"step": "my.game"}}})
    assert [own.row["secret"] for own in load_examples(config).train] == ["a", "b"]


def test_gsm8k(shared_data):
    golds = [example.gold for example in load(shared_data / "gsm8k" / "train.jsonl", dataset_name="GSM8K").train]
    assert len(golds) == 7473 and all(gold.replace(",", "").lstrip("-").isdigit() for gold in golds)


def test_held_out_sums_are_unseen_in_either_order():
    splits = load(dataset_name="Sums", split_validation_size=0.2)
    train, held_out = (
        {frozenset(e.row["input"][8:-1].split(" + ")) for e in part} for part in (splits.train, splits.validation)
    )
    assert len(held_out) == 87 and not train & held_out
