"""What a run is handed, from a recipe."""

import json
from contextlib import ExitStack
from datetime import datetime

import pyarrow.parquet
import pytest

from nemo_rl.checking.data import check_data
from nemo_rl.config import load_config
from nemo_rl.data.examples import load_examples
from nemo_rl.errors import UserError
from nemo_rl.planning.plan import make_plan
from nemo_rl.rollout.inputs import read_inputs
from tests.support import one_process
from tests.support.recipes import TINY
from tests.unit.data.test_examples import BASE, configured, pairs, write_lines

MODEL = make_plan(BASE).model


def inputs_of(config, **options):
    with ExitStack() as closing:
        return read_inputs(config, MODEL, closing, **options)


def rows_file(path, prompts):
    return str(write_lines(path, [{"input": prompt, "output": "1"} for prompt in prompts]))


def test_validation_prompts_that_are_too_long_are_counted_and_not_replaced(tmp_path):
    held_out = rows_file(tmp_path / "v.jsonl", [f"{n}" + "x" * 200 * (n % 2) for n in range(20)])
    config = configured(rows_file(tmp_path / "t.jsonl", "ab"), validation={"data_path": held_out})
    whole = inputs_of(config.changed({"grpo.max_val_samples": None}))
    assert (len(whole.validation), len(whole.overlong_validation)) == (10, 10)
    sample = inputs_of(config.changed({"grpo.max_val_samples": 8}))
    assert [own.example for own in sample.validation] == [own.example for own in whole.validation if own.serial < 8]
    assert 0 < len(sample.overlong_validation) == 8 - len(sample.validation)


def test_scoring_reads_training_data_only_for_its_validation_rows(tmp_path):
    path = rows_file(tmp_path / "t.jsonl", "abcdefghij")
    absent = {"data_path": str(tmp_path / "absent.jsonl"), "env_name": "mine"}
    changes = {"data.train": [absent], "env": {"math": {}, "mine": {"reward": "absent.reward"}}}
    inputs = inputs_of(configured(path, validation={"data_path": path}).changed(changes), trains=False)
    assert (len(inputs.examples), len(inputs.validation), list(inputs.environments)) == (0, 10, ["math"])
    split = configured(path, split_validation_size=0.3)
    assert list(load_examples(split, trains=False).validation) == list(load_examples(split).validation) != []


def test_a_run_and_check_refuse_tools_that_the_template_ignores(tmp_path):
    rows = [{"input": "a", "output": 1}, {"input": "b", "output": 1, "tools": [{"name": "f"}]}]
    config = configured(write_lines(tmp_path / "t.jsonl", rows), split_validation_size=0.5)
    config = config.changed({"policy.tokenizer.chat_template": "{{ messages[0].content }}"})
    assert "leaves out the tools" in check_data(config, MODEL).errors[0].cause
    with pytest.raises(UserError, match="leaves out the tools"):
        inputs_of(config)


@pytest.mark.parametrize("parent", ["grpo-smollm2-135m-1n0g-megatron", "grpo_math_1B"])
@pytest.mark.parametrize(("header", "keys"), [("input,output", ""), ("q,a", "input_key: q, output_key: a")])
def test_a_child_that_names_its_own_file_trains_on_it(tmp_path, parent, header, keys):
    (tmp_path / "mine.csv").write_text(f"{header}\nx,1\ny,1\n")
    train = f"{{data_path: {tmp_path}/mine.csv, prompt_file: null, {keys}}}"
    (tmp_path / "child.yaml").write_text(f"defaults: {parent}\ndata: {{train: {train}}}")
    splits = load_examples(load_config(tmp_path / "child.yaml"))
    assert pairs(splits) in ([{"input": own, "output": "1"}] for own in "xy") and len(splits.validation) == 1


@pytest.mark.slow
@pytest.mark.nightly
def test_a_run_on_a_folder_of_chats_is_dumped_and_then_scored_without_it(tmp_path):
    (folder := tmp_path / "rows").mkdir()
    chats = [[{"role": "User", "content": f"ab{n}", "at": datetime(2020, 1, 2)}] for n in range(16)]
    pyarrow.parquet.write_table(pyarrow.table({"input": chats, "output": ["a"] * 16}), folder / "a.parquet")
    path = rows_file(tmp_path / "v.jsonl", ["ab3", "c", "d" * 999])
    held_out = f"data.validation={{data_path:'{path}',env_name:letters}}"
    common = [held_out, "data.train.split_validation_size=0"]
    saving = ["checkpointing.enabled=true", f"checkpointing.checkpoint_dir={tmp_path}/saved"]
    dumping = f"+grpo.rollout_dumps.write_dir={tmp_path}/dumps"
    assert len(one_process.train(tmp_path, *common, *saving, dumping, f"+data.train.data_path={folder}")) == 2
    scoring = ["--config", TINY, "--checkpoint", tmp_path / "saved", f"logger.log_dir={tmp_path}"]
    one_process.run("eval", *scoring, *common, f"+data.train.data_path={tmp_path}/absent.jsonl")
    scores = json.loads((tmp_path / "eval_001" / "scores.json").read_text())
    assert (scores["prompts"], scores["dropped_prompts"]) == (2, 1)
