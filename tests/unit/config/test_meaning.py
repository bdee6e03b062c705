"""A setting means what was typed, or is refused."""

import json
import random

import pytest

from nemo_rl.config import load_config
from nemo_rl.config.metrics import training_metrics
from nemo_rl.config.problems import RecipeError
from nemo_rl.errors import UserError
from tests.support.recipes import ROOT, TINY, tiny

FOLDER, OPTIMIZER = "checkpointing.checkpoint_dir", "policy.megatron_cfg.optimizer"


@pytest.fixture
def child(tmp_path):
    def child(settings, parent=TINY, name="run.yaml"):
        """`settings` has the text of each value, by dotted key."""
        nested = {}
        for key, text in settings.items():
            *sections, last = key.split(".")
            holder = nested
            for section in sections:
                holder = holder.setdefault(section, {})
            holder[last] = text

        def lines(values):
            for key, own in values.items():
                yield from [f"{key}: {own}"] if isinstance(own, str) else [f"{key}:", *(f"  {n}" for n in lines(own))]

        (tmp_path / name).write_text("\n".join([f"defaults: {parent}", *lines(nested)]))
        return tmp_path / name

    return child


def refusal(recipe, *overrides):
    with pytest.raises(UserError) as caught:
        load_config(recipe, overrides)
    return caught.value


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        (FOLDER, "20260101_1200", "20260101_1200"),
        (FOLDER, "res/é", "res/é"),
        (FOLDER, "結果/1", "結果/1"),
        ("logger.wandb.name", "1.10", "1.10"),
        ("logger.wandb.name", "1e-6", "1e-6"),
        ("grpo.max_num_steps", "010", 10),
        ("grpo.max_num_steps", "1_000", 1000),
        ("checkpointing.checkpoint_must_save_by", "1:03:45:00", "1:03:45:00"),
        ("policy.generation.stop_strings", "[007, true, no]", ("007", "true", "no")),
        ("policy.megatron_cfg.env_vars", "{A: 1.10, B: True}", {"A": "1.10", "B": "True"}),
        ("policy.generation.vllm_kwargs", "{a: 1e-6, b: 007, c: 1:30}", {"a": 1e-6, "b": "007", "c": "1:30"}),
    ],
)
def test_a_value_is_the_same_in_a_file_and_on_the_command_line(child, key, text, expected):
    assert load_config(child({key: text})).at(key) == tiny(f"{key}={text}").at(key) == expected


def test_any_name_that_looks_like_a_number_stays_as_typed(child):
    draw = random.Random(0)
    names = [
        "".join([draw.choice("0123456789"), *draw.choices("0001239._ex:-", k=draw.randrange(5)), "0"])
        for _ in range(300)
    ]
    key, text = "policy.generation.stop_strings", f"[{', '.join(names)}]"
    assert load_config(child({key: text})).at(key) == tiny(f"{key}={text}").at(key) == tuple(names)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        (FOLDER, '""', "It is empty"),
        (FOLDER, "$HOME/ck", "Write ${oc.env:HOME}"),
        (FOLDER, "${HOME}/ck", "write ${oc.env:HOME}"),
        ("logger.wandb.name", "no", "in quotes"),
        ("env.letters.options", "{key: $JUDGE_API_KEY}", "Write ${oc.env:JUDGE_API_KEY}"),
        (OPTIMIZER, "{lr: 0,000001}", "run.yaml:4: an entry between { and }"),
        (OPTIMIZER, "{lr:1e-6}", "a space after each colon"),
        (OPTIMIZER, "{1: 2}", "unknown key"),
        ("env.letters.options", "{threshold: 0,5}", "Write a decimal point"),
        (f"{OPTIMIZER}.lr", "0,000001", "cannot hold a comma"),
        ("cluster.timeout_s", "1:30", "valid number"),
        ("policy.generation.colocated.offload_engine", "true", "Use 'nothing', 'cache', 'everything' or null"),
        ("policy.megatron_cfg.empty_unused_memory_level", "on", "Use 0, 1 or 2"),
        ("policy.megatron_cfg.reference_kernels", "[true]", "Use 'attention', "),
        ("policy.generation.max_new_tokens", "16384", "only 48 tokens together"),
        ("grpo.reward_shaping", "{enabled: true, overlong_buffer_length: 8}", "no response has more than 2"),
        ("checkpointing.metric_name", "train:rewrad", "Did you mean train:reward?"),
        ("checkpointing.metric_name", "train:teacher_kl", "logs no train/teacher_kl"),
        ("checkpointing.metric_name", "train:loss", "highest value would be kept"),
        ("policy.megatron_cfg.peft.dim", "16", "the whole model would be trained"),
        ("on_policy_distillation.teacher_model_by_agent_name.letters", "a/b", "no teacher would be used"),
        ("grpo.reward_scaling.target_min", "-1", "would not be scaled"),
        (f"{OPTIMIZER}.muon_momentum", "0.9", "another optimizer would train"),
        ("policy.optimizer.kwargs.lr", "1e-5", f"with {OPTIMIZER}.lr = 0.0003"),
        ("policy.scheduler", "[{name: torch.optim.lr_scheduler.LinearLR}]", "It configures DTensor"),
        ("policy.dtensor_cfg.lora_cfg.enabled", "true", "Move its settings to policy.megatron_cfg.peft"),
        ("env.mine.reward", "mine.reward", "the rewards would come from letters"),
        ("env.leters.timeout_s", "5", "No data set uses"),
    ],
)
def test_what_would_not_do_as_it_says_is_refused(child, key, text, expected):
    assert expected in str(refusal(child({key: text, "checkpointing.enabled": "true"})))


def test_a_limit_on_kept_sets_needs_sampling_replay(child):
    parent = child({"policy.sampling_replay.enabled": "false"})
    assert "no kept set would be stored" in str(refusal(parent, "policy.sampling_replay.max_kept_tokens=8"))


@pytest.mark.parametrize("key", [FOLDER, "policy.megatron_cfg.peft.restore_from", "+env.letters.options.key"])
def test_an_unset_variable_on_the_command_line_is_refused(key):
    assert "Is a variable unset?" in str(refusal(TINY, f"{key}="))


def test_a_folder_that_has_a_dollar_in_its_name_is_used(tmp_path):
    (tmp_path / "$HOME").mkdir()
    assert tiny(f"{FOLDER}='{tmp_path}/$HOME/ck'").at(FOLDER) == f"{tmp_path}/$HOME/ck"


def test_a_parent_may_set_up_what_is_off_and_a_child_may_not_rely_on_it(child):
    settings = {"policy.megatron_cfg.enabled": "true", "policy.megatron_cfg.peft": "{enabled: false, dim: 8}"}
    parent = child(settings | {"policy.optimizer.kwargs.lr": "1e-5"}, name="parent.yaml")
    assert load_config(parent).at(f"{OPTIMIZER}.lr") == 3e-4
    error = refusal(child({"policy.megatron_cfg.peft.dim": "16"}, parent), "policy.optimizer.kwargs.lr=2e-5")
    assert isinstance(error, RecipeError)
    assert [own.fixes for own in error.problems] == [
        ({"policy.megatron_cfg.peft.enabled": True},),
        ({f"{OPTIMIZER}.lr": 2e-5},),
    ]
    assert not load_config(f"{TINY}-lora", ["policy.megatron_cfg.peft.enabled=false"]).policy.megatron_cfg.peft.enabled


def test_a_reward_that_no_data_set_names_is_refused_wherever_the_data_is_set(child):
    recipe = child({"env.mine.reward": "mine.reward"}, "grpo_math_1B")
    assert "would come from math" in str(refusal(recipe, "data.train.max_samples=5"))
    assert load_config(recipe, ["data.train.env_name=mine"]).data.environments == ["mine"]


def test_every_metric_of_real_runs_may_rank_checkpoints():
    logged = json.loads((ROOT / "tests/unit/suites/metric_names.json").read_text())
    recipes = [f"{TINY}-async", "grpo-glm5.2-8n8g-megatron-lora-calculator", "distillation-glm5.2-tiny-1n0g-megatron"]
    recipes.append(f"{TINY}-agent")
    known = {f"train/{name}" for recipe in recipes for name in training_metrics(load_config(recipe))}
    assert {name for name in logged if name.startswith("train/")} - known == {
        "train/preference_loss",
        "train/reward/correct",
        "train/reward/starts",
    }
    assert tiny("checkpointing.metric_name=train:reward/correct").checkpointing.metric == "train/reward/correct"
    ranking = "checkpointing={metric_name:'train:preference_loss',higher_is_better:false}"
    assert load_config("dpo", [ranking]).checkpointing.metric == "train/preference_loss"
