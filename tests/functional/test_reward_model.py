"""Runs whose reward is a model: every logged score is what transformers gives that conversation."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.tracking.samples import read_samples, sample_files
from tests.support import one_process, recipes
from tests.support.models import FAMILIES, VOCAB

pytestmark = pytest.mark.slow

LONGEST = 61  # the template adds 31 bytes to a prompt of 23 to 31 letters and its response
RECIPE = f"""
defaults: {recipes.ROOT}/examples/configs/recipes/llm/{recipes.TINY}.yaml
grpo: {{max_val_samples: 8}}
data:
  train: {{env_name: reward_model}}
env:
  reward_model:
    model_name: FOLDER
    max_model_len: {LONGEST}
    max_failure_rate: 0.9
    num_workers: 1
"""
LISTED = "[{function: reward_model, weight: 0.5}, {function: nemo_rl.environments.toy.coin_flip}]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A reward model that transformers wrote, of another family and with another tokenizer than the policy's."""
    folder = tmp_path_factory.mktemp("reward_model")
    torch.manual_seed(0)
    config = AutoConfig.for_model(**FAMILIES["qwen3-moe"], num_labels=1)
    AutoModelForSequenceClassification.from_config(config, dtype=torch.float32).save_pretrained(folder)
    Tokenizer(TokenizerConfig(name="bytes"), VOCAB).hf.save_pretrained(folder / "tokenizer")
    for file in (folder / "tokenizer").iterdir():
        shutil.move(file, folder)
    (folder / "recipe.yaml").write_text(RECIPE.replace("FOLDER", json.dumps(str(folder))))
    return folder


def assert_are_transformers_scores(folder, files, score=lambda sample: sample.reward):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    samples = [sample for file in files for sample in read_samples(file)]
    for sample in samples:
        chat = [{"role": "user", "content": sample.prompt}, {"role": "assistant", "content": sample.response}]
        inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")
        if inputs["input_ids"].shape[1] > LONGEST:
            assert sample.reward is None and "env.reward_model.max_model_len" in sample.error
        else:
            assert score(sample) == pytest.approx(model(**inputs).logits.item(), abs=1e-4)
    assert {sample.reward is None for sample in samples} == {True, False}


def logged(log_dir):
    return [*sample_files(log_dir, "train").values(), *sample_files(log_dir, "val").values()]


def test_training_and_validation_with_it_among_several_rewards(folder, tmp_path):
    overrides = f"++env.reward_model.rewards={LISTED}", "grpo.val_at_end=true"
    metrics = one_process.train(tmp_path, *overrides, recipe=folder / "recipe.yaml")
    assert min(recipes.series(metrics, "train/grad_norm")) > 0 and len(logged(tmp_path)) == 3
    assert_are_transformers_scores(folder, logged(tmp_path), lambda s: 2 * (s.reward - s.components["coin_flip"]))


def test_eval(folder, checkpoints, tmp_path):
    policy = [*recipes.on_checkpoint(checkpoints["llama"]), "policy.max_total_sequence_length=64"]
    one_process.run("eval", "--config", folder / "recipe.yaml", f"logger.log_dir={tmp_path}", *policy)
    assert_are_transformers_scores(folder, tmp_path.rglob("responses.jsonl"))


@pytest.mark.nightly
def test_in_its_own_layout_while_the_policy_trains(folder, tmp_path):
    layout = "{pipeline_model_parallel_size: 2}"
    overrides = ["cluster.cpu_ranks=2", f"++env.reward_model.megatron_cfg={layout}", "grpo.async_grpo.enabled=true"]
    overrides += ["policy.generation.colocated.enabled=false"]
    recipes.train(tmp_path, *recipes.SHORT, *overrides, recipe=str(folder / "recipe.yaml"))
    assert_are_transformers_scores(folder, logged(tmp_path))


@pytest.mark.nightly
def test_a_rehearsal_shrinks_it(folder):
    report = one_process.run("rehearse", "--config", folder / "recipe.yaml", "--offline").stdout
    assert "A reward model scores the conversations of reward_model" in report and "a random qwen3_moe" in report
