"""Rehearsals of SFT, DPO and reward models."""

import json

import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.rehearsal.miniature import shrink
from nemo_rl.data.offline_inputs import read_offline_inputs
from nemo_rl.models.model import read_model
from tests.support import one_process
from tests.support.recipes import NEMO_RL, run

COLUMNS = {
    "sft": {"chat_key": "turns", "input_key": "q", "output_key": "a"},
    "dpo": {"prompt_key": "q", "chosen_key": "good", "rejected_key": "bad"},
    "rm": {"dataset_name": "BinaryPreferenceDataset", "prompt_key": "q", "chosen_key": "good", "rejected_key": "bad"},
}


def inputs_of(algorithm, data, folder):
    found = Subject(f"{algorithm}-glm5.2-tiny-1n0g-megatron", ["policy.tokenizer.name=org/absent"]).diagnose()
    real = found.recipe.config.changed(data)
    small = real.changed(shrink(real, found.plan, folder, offline=True).changes)
    return read_offline_inputs(small, read_model(small.policy))


@pytest.mark.parametrize("algorithm", COLUMNS)
def test_stand_in_rows_need_none_of_the_real_columns_and_validation_gets_its_own(algorithm, tmp_path):
    source = {"data_path": "org/absent", "split": "a", "system_key": "rules", "tool_key": "apis"} | COLUMNS[algorithm]
    inputs = inputs_of(algorithm, {"data.train": source, "data.validation": source}, tmp_path)
    assert (len(inputs.stream.rows), len(inputs.validation)) == (256, 4)
    assert len(inputs.validation[0].samples) == (1 if algorithm == "sft" else 2)


def test_the_built_in_tokenizer_trains_on_a_local_files_reasoning_and_tool_calls(tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "reasoning_content": "Unsure.", "tool_calls": [call]},
        {"role": "tool", "content": "Blue."},
        {"role": "assistant", "content": "No."},
    ]
    tools = [{"type": "function", "function": {"name": "look"}}]
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
    data = {"data.train": {"data_path": str(file)}, "sft.val_at_start": False, "sft.val_at_end": False}
    inputs = inputs_of("sft", data, tmp_path)
    ((sample,),) = (row.samples for row in inputs.stream.take(1))
    trained = inputs.encoding.tokenizer.hf.decode(sample.response[sample.loss_mask.astype(bool)].tolist())
    assert trained.startswith("<think>Unsure.</think><tool_call>") and trained.endswith("</tool_call><eos>No.<eos>")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "has_adapter"),
    [
        pytest.param(algorithm, has_adapter, marks=[pytest.mark.nightly] * (algorithm != "dpo" or has_adapter))
        for algorithm in COLUMNS
        for has_adapter in (False, True)
    ],
)
def test_a_recipe_trains_resumes_and_exports_and_its_report_claims_no_rollouts(algorithm, has_adapter, tmp_path):
    recipe, adapter = f"{algorithm}-glm5.2-tiny-1n0g-megatron", f"policy.megatron_cfg.peft.enabled={has_adapter}"
    output = one_process.run("rehearse", "--config", recipe, "--in-process", "--keep", tmp_path, adapter).stdout
    report = output.partition("Proved:")[2]
    assert "Resumed from" in output and "in 4 steps, and 4 validation(s)" in report and "passed" in report
    assert not [word for word in ("refit", "engine", "vLLM", "Reward", "sampler") if word in report]
    assert ("the first preference loss is 0.6931" in report) == (algorithm == "dpo")
    assert list(tmp_path.glob("export/*.safetensors")) and (tmp_path / "adapter").is_dir() == has_adapter


@pytest.mark.slow
@pytest.mark.nightly
def test_dpo_at_glm_scale_rehearses_offline_at_each_axis():
    result = run([*NEMO_RL, "rehearse", "--config", "dpo-glm5.2-8n8g-megatron-lora", "--offline"])
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Training at TP 2 x DP 2 x EP 2, then one rank" in result.stdout
    assert "generated pairs of letters" in result.stdout and "the first preference loss is 0.6931" in result.stdout
