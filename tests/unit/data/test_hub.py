"""Folders, and data sets on the Hub's stand-in."""

import io
import json
import sys

import datasets
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from nemo_rl.checking.data import check_data
from nemo_rl.errors import UserError
from tests.unit.data.test_examples import configured, load, pairs

EXACT = ["007", "1.10", "12345678901234567891"]
TABLE = "input,output\n" + "".join(f"q{gold},{gold}\n" for gold in EXACT)
CHAT = {"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": "4", "style": "rule"}}
CARD = """---
configs:
- config_name: {0}
  data_files: [{{split: train, path: {0}/train-*}}, {{split: test, path: {0}/test-*}}]
---"""


def parquet(*rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), file := io.BytesIO())
    return file.getvalue()


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def golds(examples):
    return [example.gold for example in examples]


def test_a_table_keeps_its_digits_in_a_folder_on_the_hub_and_offline(hub, tmp_path, monkeypatch):
    hub["me/table"] = {"rows.csv": TABLE.encode()}
    assert golds(load(fill(tmp_path / "folder", hub["me/table"])).train) == golds(load("me/table").train) == EXACT
    go_offline(monkeypatch)
    assert golds(load("me/table").train) == EXACT


def test_what_datasets_once_guessed_the_types_of_is_not_trained_on(hub, monkeypatch):
    hub["me/table"], hub["me/typed"] = (
        {"rows.csv": TABLE.encode()},
        {"a.parquet": parquet({"input": "q", "output": "07"})},
    )
    for name in hub:
        datasets.load_dataset(name)
    go_offline(monkeypatch)
    assert golds(load("me/typed").train) == ["07"]
    with pytest.raises(UserError, match="guessing at types"):
        load("me/table")


def test_check_reads_them_with_torch_barred_and_fails_on_what_it_cannot_read(hub, tmp_path, monkeypatch):
    hub["me/table"] = {"rows.csv": TABLE.encode()}
    with monkeypatch.context() as barring:
        barring.setitem(sys.modules, "torch", None)
        for name in (fill(tmp_path / "folder", hub["me/table"]), "me/table"):
            assert len(load(name).train) == 3 and sys.modules["torch"] is None
    (tmp_path / "empty").mkdir()
    for name in (tmp_path / "empty", tmp_path / "absent", "me/absent"):
        assert str(name) in check_data(configured(name), None).errors[0].cause


def test_every_file_of_a_folder_counts_and_validation_takes_its_own_split(tmp_path):
    files = {"train-a.csv": b"input,output\na,1", "train-b.jsonl": b'{"input": "b", "output": 2}'}
    folder = fill(tmp_path, files | {"train-c.csv": b"input,output\nc,3", "test.csv": b"input,output\nd,4"})
    splits = load(folder, validation={"data_path": str(folder)})
    assert (golds(splits.train), golds(splits.validation)) == (["1", "2", "3"], ["4"])
    assert splits.train[1].place == f"{folder}/train-b.jsonl:1"
    with pytest.raises(UserError, match="no split dev, only train, test"):
        load(folder, split="dev")


@pytest.mark.parametrize(
    ("name", "repository", "row"),
    [
        ("DAPOMath17K", "BytedTsinghua-SIA/DAPO-Math-17k", CHAT),
        ("DeepScaler", "agentica-org/DeepScaleR-Preview-Dataset", {"problem": "q", "answer": "4"}),
        ("AIME2024", "HuggingFaceH4/aime_2024", {"problem": "q", "answer": "4"}),
    ],
)
def test_a_named_data_set(hub, name, repository, row):
    hub[repository] = {"rows.json": json.dumps([row]).encode()} if "Deep" in name else {"data/a.parquet": parquet(row)}
    assert pairs(load(dataset_name=name)) == [{"input": "q", "output": "4"}]


def test_a_subset_is_found_by_its_card(hub, tmp_path):
    files = {
        f"main/{own}-0.parquet": parquet({"question": own, "answer": f"x\n#### {len(own)}"})
        for own in ("train", "test")
    }
    hub["openai/gsm8k"] = files | {"README.md": CARD.format("main").encode(), "other/train-0.parquet": b"never read"}
    for path in (None, str(fill(tmp_path / "clone", hub["openai/gsm8k"]))):
        splits = load(path, dataset_name="GSM8K", validation={"dataset_name": "GSM8K", "data_path": path})
        assert (golds(splits.train), golds(splits.validation)) == (["5"], ["4"])


@pytest.mark.parametrize(("name", "for_validation"), [("DAPOMath17K", 3), ("DAPOMathAIME2024", 12)])
def test_dapos_copies_are_left_out_but_for_aimes_in_validation(hub, tmp_path, name, for_validation):
    def copies(texts):
        rows = [CHAT | {"prompt": [{"role": "user", "content": text}]} for text in texts]
        return parquet(*(row | {"extra_info": {"index": copy}} for copy in range(4) for row in rows))

    hub["BytedTsinghua-SIA/DAPO-Math-17k"] = hub["BytedTsinghua-SIA/AIME-2024"] = {"a.parquet": copies("xyz")}
    path = fill(tmp_path, {"a.parquet": copies("abc")}) / "a.parquet"
    splits = load(path, dataset_name=name, max_samples=5, validation={"dataset_name": name})
    assert [row["input"] for row in pairs(splits)] == ["a", "b", "c"] and len(splits.validation) == for_validation


SHARDS = [f"{split}-0000{n}" for split in ("train", "train_1M", "train_2M") for n in (0, 1)]
FILES = {f"data/{own}-of-00002.parquet": parquet({"problem": own, "expected_answer": "4"}) for own in SHARDS}


def problems(path=None, **source):
    return [row["input"] for row in pairs(load(path, dataset_name="OpenMathInstruct-2", **source))]


def test_only_the_split_in_use_is_fetched_and_it_is_found_offline(hub, tmp_path, monkeypatch):
    hub["nvidia/OpenMathInstruct-2"] = FILES
    assert problems() == ["train_1M-00000", "train_1M-00001"]
    go_offline(monkeypatch)
    assert sorted(path.name[:14] for path in tmp_path.rglob("*.parquet")) == problems()
    with pytest.raises(UserError, match="could not be loaded"):
        problems(split="train_2M")
    next(tmp_path.rglob("*.parquet")).unlink()  # as a download that was cut short
    with pytest.raises(UserError, match="could not be loaded"):
        problems()


@pytest.mark.parametrize("split", ["train_2M[1:]+train[:1]", "train_1M[:50%]", "train[-1:]+train_1M"])
def test_a_split_is_cut_as_datasets_cuts_it(hub, tmp_path, split):
    clone = fill(tmp_path / "clone", FILES)
    assert problems(clone, split=split) == list(datasets.load_dataset(str(clone), split=split)["problem"])
