"""Validation by data set and by reward, and the recipe's keys that name its metrics."""

import logging
import random
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest

from nemo_rl.algorithms.eval_records import score_record
from nemo_rl.algorithms.eval_table import eval_table
from nemo_rl.config.metrics import named_ks, required_metrics, validation_metric_names
from nemo_rl.errors import UserError
from nemo_rl.rollout.prompt_scores import PromptScores
from nemo_rl.rollout.validation import Validator, validation_metrics
from nemo_rl.tracking.console import Console
from nemo_rl.tracking.metrics import under
from tests.support.groups import example, group_of
from tests.support.recipes import ROOT, tiny
from tests.support.rollouts import Speaker, with_rollouts

WRONG, RIGHT, BARE = {"format": 1, "correct": 0}, {"format": 1, "correct": 1}, {"format": 0, "correct": 0}
TOY = "nemo_rl.environments.toy"
TWO_SETS = [
    "data.train.split_validation_size=0",
    "data.validation=[{name:aime,dataset_name:Sums,env_name:sums},{name:easy,dataset_name:Sums,env_name:letters}]",
    f"env.sums={{rewards:[{{name:correct,function:{TOY}.exact_answer}},{{name:luck,function:{TOY}.coin_flip}}]}}",
    "grpo.val_num_generations_per_prompt=6",
    "checkpointing.enabled=true",
]


def test_each_data_set_agrees_with_a_count_over_its_own_responses():
    rng = random.Random(0)
    for _ in range(20):
        n = rng.randint(1, 6)
        rows = {name: [rng.choices([WRONG, RIGHT, BARE, None], k=n) for _ in range(9)] for name in "abc"}
        too_long = {name: rng.randint(0, 2) for name in rows}
        groups = [group_of(*own, dataset=name) for name in rows for own in rows[name]]
        rng.shuffle(groups)
        overlong = [example(name) for name in rows for _ in range(too_long[name])]
        metrics = validation_metrics(groups, overlong, more_ks=range(1, n + 1))
        for prefix, names in [("", "abc"), *((f"dataset/{name}/", name) for name in rows)]:
            own = [row for name in names for row in rows[name] + [[None] * n] * too_long[name]]
            flat = [rewards or BARE for row in own for rewards in row]
            expected = {
                "reward": fmean(sum(rewards.values()) for rewards in flat),
                "accuracy": flat.count(RIGHT) / len(flat),
            }
            expected |= {f"reward/{name}": fmean(rewards[name] for rewards in flat) for name in RIGHT}
            expected |= {
                f"pass@{k}": fmean(RIGHT in some for row in own for some in combinations(row, k))
                for k in range(1, n + 1)
            }
            expected |= {"pass_k": expected[f"pass@{n}"], "dropped_prompts": sum(too_long[name] for name in names)}
            assert {name: metrics[prefix + name] for name in expected} == pytest.approx(expected)
            assert metrics[f"{prefix}pass@1_low"] <= expected["accuracy"] <= metrics[f"{prefix}pass@1_high"]


def test_an_overlong_prompt_counts_in_its_own_data_set_and_environment():
    groups = [group_of(1, dataset="a", env="x"), group_of(1, dataset="b", env="y")]
    metrics = validation_metrics(groups, [example("b", "y"), example("c", "z")], is_mixed=True)
    parts = "dataset/a", "dataset/b", "dataset/c", "env/x", "env/y", "env/z"
    assert [metrics[f"{part}/accuracy"] for part in parts] == [1, 0.5, 0] * 2 and metrics["accuracy"] == 0.5
    assert metrics["dataset/c/prompts"] == 0 and "dataset/c/avg_length" not in metrics


def test_graded_rewards_take_accuracy_from_their_own_environment_alone():
    essays = [group_of(0.7, dataset="hard", env="judge"), group_of(0, dataset="harder", env="judge")]
    metrics = validation_metrics([group_of(RIGHT, dataset="sums"), *essays])
    assert [name for name in metrics if name.endswith("accuracy")] == ["dataset/sums/accuracy"]
    assert metrics["reward/format"] == 1 and "dataset/hard/reward/format" not in metrics


def test_more_responses_to_the_same_prompts_do_not_narrow_an_interval():
    few, many = (validation_metrics([group_of(*[index % 2] * n) for index in range(30)]) for n in (1, 64))
    assert (few["pass@1_low"], few["pass@1_high"]) == (many["pass@1_low"], many["pass@1_high"])


def test_few_ks_are_logged_and_the_docs_and_the_recipes_checks_know_every_name():
    logged = validation_metrics([group_of(*[0, 1] * 50)], more_ks=[10])
    assert [int(name[5:]) for name in logged if name[5:].isdigit()] == [1, 2, 4, 8, 10, 16, 32, 64, 100]

    groups = [group_of(*[{"correct": 1, "luck": 0}] * 6, dataset="aime", env="sums")]
    groups += [group_of(*[1] * 6, dataset="easy", env="letters")]
    logged = validation_metrics(groups, more_ks=range(1, 7), is_mixed=True)
    assert set(logged) == set(validation_metric_names(tiny(*TWO_SETS)))
    page = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in logged if not set(name) & set("/@") and f"`{name}`" not in page] == []


def stop_at(metric):
    return f"grpo={{stop_at_validation_metric:'{metric}',stop_at_validation_threshold:0.6}}"


def rank_by(metric):
    return f"checkpointing.metric_name='val:{metric}'"


@pytest.mark.parametrize("use", [stop_at, rank_by])
@pytest.mark.parametrize(
    ("metric", "complaint"),
    [
        ("dataset/aime/pass@5_low", None),
        ("env/sums/reward/luck", None),
        ("dataset/aime/reward/correct/part", None),
        ("dataset/easy/reward/anything", None),  # only that reward's code knows its names
        ("dataset/amie/accuracy", "Did you mean (val:)?dataset/aime/accuracy"),
        ("dataset/aime/reward/corect", "Did you mean (val:)?dataset/aime/reward/correct"),
        ("validation/accuracy", "Did you mean (val:)?accuracy"),
        ("dataset/aime/pass@8", "val_num_generations_per_prompt to 8"),
        ("pass@0", "logs no validation/pass@0"),
    ],
)
def test_a_metrics_name_is_checked_with_the_recipe(use, metric, complaint):
    if complaint:
        with pytest.raises(UserError, match=complaint):
            tiny(*TWO_SETS, use(metric))
    else:
        config = tiny(*TWO_SETS, use(metric))
        assert list(required_metrics(config).values()) == [metric] and named_ks(config) == [5] * ("@" in metric)


def test_a_run_that_saves_nothing_may_inherit_any_ranking():
    assert required_metrics(tiny(rank_by("total_reward/mean"))) == {}


def validate(reward, *overrides, overlong=0):
    config = tiny("checkpointing.enabled=true", *overrides)

    async def work(stream, rollouts):
        too_long = [example("set")] * overlong
        validator = Validator(stream.take(2), rollouts, config.grpo, too_long, required_metrics(config))
        return validator, await validator.run()

    env = {"reward": "tests.support.rewards.constant", "options": {"reward": reward}}
    return with_rollouts(work, lambda own: Speaker(str, own), ["a", "b"], env, group_size=2)


@pytest.mark.parametrize(("metric", "overlong", "stops"), [("pass_k", 0, True), ("reward/format", 2, False)])
def test_stopping_goes_by_all_prompts(metric, overlong, stops):
    validator, validation = validate(RIGHT, stop_at(metric), overlong=overlong)
    assert validator.is_good_enough(under("validation", validation.metrics)) == stops


def test_the_first_validation_refuses_a_metric_that_the_rewards_do_not_give():
    assert "accuracy" not in validate(0.7)[1].metrics  # the default ranking then goes by the reward
    with pytest.raises(UserError, match=r"(?s)stop_at_validation_metric.*no accuracy.*solved_by"):
        validate(0.7, stop_at("accuracy"))
    with pytest.raises(UserError, match=r"(?s)metric_name.*Did you mean val:reward/format\?"):
        validate(RIGHT, rank_by("reward/fromat"))


def test_the_console_has_a_line_for_each_data_set(caplog):
    caplog.set_level(logging.INFO)
    metrics = validation_metrics([group_of(RIGHT, WRONG, dataset="aime"), group_of(BARE, BARE, dataset="gsm8k")])
    Console(9).write(4, under("validation", metrics))
    assert caplog.messages[1:] == [
        "  aime  | accuracy 0.500 | pass@2 1.000 | reward 1.500 (correct 0.500, format 1.000) | length 3.0",
        "  gsm8k | accuracy 0.000 | pass@2 0.000 | reward 0.000 (correct 0.000, format 0.000) | length 3.0",
    ]


def test_the_table_pairs_each_prompt_with_itself():
    def scores(gained):
        rows = {"a": [[RIGHT if n < 15 + gained else WRONG] * 2 for n in range(30)], "b": [[RIGHT, None]]}
        return PromptScores.of([group_of(*row, dataset=name) for name in rows for row in rows[name]], [], [1, 2])

    lines = [" ".join(line.split()) for line in eval_table({"base": scores(0), "new": scores(6)}, 2)]
    # Agresti and Coull's intervals for 15 and 21 of 30, which overlap; Bonett and Price's for 6 gained and none lost.
    assert lines[1:4] == [
        "a (30 prompts) base new",
        "accuracy 0.500 [0.332, 0.668] 0.700 [0.520, 0.835]",
        "difference +0.200 [+0.027, +0.348] *",
    ]
    assert lines.count("verifier_failures 1 1") == 2 and "All data sets (31 prompts) base new" in lines


def test_scores_json_keeps_its_keys():
    groups = [group_of(1, 0), group_of(1, 1), group_of(0, None)]
    groups[0].trajectories[0] = replace(groups[0].trajectories[0], finish_reason="length")
    record = score_record(PromptScores.of(groups, [example()], [1, 2]), 2)
    expected = {"prompts": 3, "dropped_prompts": 1, "mean@2": 3 / 8, "accuracy": 3 / 8, "pass@2": 0.5, "avg_length": 3}
    expected |= {"truncation_rate": 1 / 6, "all_equal_rate": 2 / 3, "verifier_failures": 1}
    assert {name: record[name] for name in expected} == pytest.approx(expected)
