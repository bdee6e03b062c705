"""Runs with two validation sets and two rewards, and their checkpoints side by side."""

import json
import shutil
from statistics import fmean

import pytest

from nemo_rl.generation.group import Engines
from tests.functional.test_vllm import VLLM
from tests.support import one_process
from tests.support.recipes import NEMO_RL, TINY, lora, megatron, on_checkpoint, run

pytestmark = pytest.mark.slow

TOY = "nemo_rl.environments.toy"
RECIPE = """
defaults: {parent}
grpo: {{val_num_generations_per_prompt: 4, max_val_samples: 24}}
data:
  train: {{name: letters}}
  validation: {{data_path: {folder}/few.csv, env_name: letters}}
env:
  letters:
    reward: null
    rewards: [{{name: exact, function: {toy}.exact_answer}}, {{name: luck, function: {toy}.coin_flip, weight: 0}}]
checkpointing: {{enabled: true, checkpoint_dir: {folder}/saved, save_period: 2, metric_name: "val:dataset/few/pass@3"}}
logger: {{log_dir: {folder}}}
"""


def read_json(path):
    return json.loads(path.read_bytes())


def samples(*arguments):
    return [json.loads(line) for line in one_process.run("samples", *arguments, "--json").stdout.splitlines()]


def announce_engine_starts():
    start = Engines.start
    Engines.start = lambda *arguments: print("engines start") or start(*arguments)


def trained(folder, parent):
    (folder / "few.csv").write_text(f"input,output\naab,a\nbbc,b\nccd,c\n{'d' * 99},d\n")
    (recipe := folder / "recipe.yaml").write_text(RECIPE.format(parent=parent, folder=folder, toy=TOY))
    schedule = "grpo={max_num_steps:4,val_period:2,val_at_start:true,num_prompts_per_step:8}"
    rows = one_process.train(folder, schedule, *megatron(**{"optimizer.lr": 1e-2}), recipe=recipe)
    return recipe, {row["step"]: row for row in rows}


@pytest.mark.parametrize("parent", [TINY, pytest.param(f"{TINY}-lora", marks=pytest.mark.nightly)])
def test_one_start_of_the_engines_gives_each_model_the_responses_that_the_run_got_from_it(tmp_path, parent):
    recipe, rows = trained(tmp_path, parent)
    checkpoints = ["--checkpoint", tmp_path / "saved/step_4", "--checkpoint", tmp_path / "saved/step_2"]
    output = one_process.run("eval", "--config", recipe, *checkpoints, "--base", prepare=announce_engine_starts).stdout
    assert output.count("engines start") == 1 and "few (4 prompts) base step_4 step_2" in " ".join(output.split())

    folder, steps = tmp_path / "eval_001", {"base": 0, "step_4": 4, "step_2": 2}
    responses = {model: (folder / model / "responses.jsonl").read_text() for model in steps}
    scores = {model: read_json(folder / model / "scores.json") for model in steps}
    assert (
        len(set(responses.values())) == 3
        and scores["step_2"]["weights_checksum"] != scores["step_4"]["weights_checksum"]
    )
    for model, step in steps.items():
        assert responses[model] == (tmp_path / f"exp_001/val_data_step{step}.jsonl").read_text()
        for name in ("accuracy", "dataset/few/pass@3", "dataset/letters/reward/luck", "dataset/few/dropped_prompts"):
            assert scores[model][name] == rows[step][f"validation/{name}"]
    assert scores["base"]["data_fingerprints"].keys() == {"few", "letters"} and scores["step_2"]["step"] == 2
    assert scores["base"]["environments"]["letters"]["rewards"][1]["weight"] == 0

    lines = samples(folder, "--dataset", "letters")
    accuracy = {model: fmean(line["solved"] for line in lines if line["model"] == model) for model in steps}
    gain = read_json(folder / "comparison.json")["differences"]["step_4"]["dataset/letters/accuracy"]
    assert gain["low"] < gain["value"] == pytest.approx(accuracy["step_4"] - accuracy["base"]) and len(lines) == 3 * 80
    assert {(own["prompt"], own["gold"]) for own in samples(tmp_path, "--row", "few.csv:3")} == {("bbc", "b")}


@pytest.mark.nightly
def test_the_best_step_other_rope_settings_and_mistakes(tmp_path):
    recipe, rows = trained(tmp_path, TINY)
    evaluate = ["eval", "--config", recipe, "-k", "1", "--checkpoint", tmp_path / "saved"]
    one_process.run(*evaluate, "--best")
    best = max((4, 2), key=lambda step: rows[step]["validation/dataset/few/pass@3"])
    assert read_json(tmp_path / "eval_001/scores.json")["step"] == best
    assert "2 times" in one_process.run(*evaluate, "--checkpoint", tmp_path / "saved/step_4", status=2).stderr

    other = shutil.copytree(tmp_path / "saved/step_4", tmp_path / "other/step_4")
    (other / "checksums.json").unlink()
    config = read_json(path := other / "policy/tokenizer/config.json")
    path.write_text(json.dumps(config | {"rope_parameters": config["rope_parameters"] | {"rope_theta": 2.0}}))
    output = one_process.run(*evaluate, "--checkpoint", other, "--base", "grpo.seed=1", prepare=announce_engine_starts)
    assert output.stdout.count("engines start") == 2 and "did not start from this base" in output.stdout
    assert list(read_json(tmp_path / "eval_002/comparison.json")["differences"]) == ["saved-step_4", "other-step_4"]


@pytest.mark.vllm
@pytest.mark.nightly
@pytest.mark.parametrize("adapter", [[], lora()], ids=["full", "lora"])
def test_vllm_keeps_nothing_of_the_models_before(tmp_path, checkpoints, adapter):
    """Two copies of one checkpoint are scored, one after the base and one after another step."""
    model = [*on_checkpoint(checkpoints["vllm-moe"]), *adapter, "grpo.max_val_samples=8"]
    saving = f"checkpointing={{enabled:true,save_period:1,checkpoint_dir:'{tmp_path}/saved'}}"
    one_process.train(tmp_path, *model, *VLLM[3:5], saving, *megatron(**{"optimizer.lr": 1e-2}))
    shutil.copytree(tmp_path / "saved/step_2", tmp_path / "saved/copy")
    models = [f"--checkpoint={tmp_path}/saved/{name}" for name in ("step_2", "step_1", "copy")]
    result = run([*NEMO_RL, "eval", "--config", TINY, f"logger.log_dir={tmp_path}", *model, *VLLM, "--base", *models])
    assert result.returncode == 0, result.stdout + result.stderr
    responses = {path.parent.name: path.read_text() for path in tmp_path.glob("eval_001/*/responses.jsonl")}
    assert responses["step_2"] == responses["copy"] and len(set(responses.values())) == 3
