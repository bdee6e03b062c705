import random

import pytest

from nemo_rl.errors import RunError, UserError
from nemo_rl.rollout.scores import named_rewards, solved
from tests.support.recipes import tiny
from tests.support.rollouts import group_of

REWARDS = "tests.support.rewards"
MATH = {"function": "nemo_rl.environments.math.hf_math_verify"}
LENGTH = {"function": "tests.support.ported_rewards.characters", "name": "length"}
UNSOUND = {"function": f"{REWARDS}.unsound"}


def constant(name, reward, weight=1):
    return {"function": f"{REWARDS}.constant", "name": name, "weight": weight, "options": {"reward": reward}}


def test_training_gets_the_weighted_sum_and_the_logs_the_unweighted_values():
    rng = random.Random(0)
    for _ in range(10):
        values, weights = ([rng.choice([0, rng.uniform(-3, 3)]) for _ in range(4)] for _ in range(2))
        entries = [constant(*entry) for entry in zip("abcd", values, weights, strict=True)]
        (own,) = group_of(["x"], {"rewards": [*entries, constant("e", {"f": 1, "g": 2}, 0.5)]}).trajectories
        assert own.reward == pytest.approx(1.5 + sum(v * w for v, w in zip(values, weights, strict=True)))
        assert own.components == dict(zip("abcd", values, strict=True)) | {"e": 3, "e/f": 1, "e/g": 2}


def test_a_reward_of_weight_0_changes_no_reward_and_no_verdict():
    responses, noise = [r"\boxed{4}", "5"], {"reward_noise": 0.1}
    alone = group_of(responses, noise, gold="4")
    beside = group_of(responses, noise | {"rewards": [LENGTH | {"weight": 0}, MATH]}, gold="4")
    assert beside.rewards == alone.rewards and solved([beside]) == solved([alone]) == [[True, False]]
    assert named_rewards([beside]) == named_rewards([alone]) | {"length": 5, "hf_math_verify": 0.5}


@pytest.mark.parametrize(
    ("bad", "inline"), [(["raise", "nan"], True), pytest.param(["hang", "exit"], False, marks=pytest.mark.slow)]
)
def test_a_failure_at_weight_0_costs_no_training_and_raises_no_score(bad, inline, caplog):
    env = {"rewards": [constant("a", 2), UNSOUND | {"weight": 0}], "max_failure_rate": 0, "timeout_s": 1}
    group = group_of([*bad, "fine", "fine"], env, inline=inline)
    assert group.rewards == [2] * 4 and named_rewards([group]) == {"a": 2, "unsound": 0.5}
    assert [(own.error or "")[:9] for own in group.trajectories] == ["unsound: "] * 2 + [""] * 2
    assert "The reward unsound of env.mine failed on 2 of 4" in caplog.text and "still trained on" in caplog.text


def test_a_failure_with_a_weight_costs_the_response_once_and_names_its_reward():
    env = {"rewards": [constant("a", 2), UNSOUND, UNSOUND | {"name": "again"}], "max_failure_rate": 0.5}
    failed, fine = group_of(["raise", "fine"], env).trajectories
    assert (failed.reward, failed.components, fine.reward, fine.error) == (None, {"a": 2}, 4, None)
    assert failed.error.startswith("unsound: KeyError: 'oops'") and "; again: KeyError" in failed.error
    with pytest.raises(RunError, match=r"The reward unsound of env.mine failed on 1 of 2"):
        group_of(["raise", "fine"], env | {"max_failure_rate": 0.1})


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"rewards": [LENGTH, constant("a", 1)]}, None),
        ({"rewards": [LENGTH]}, None),
        ({"rewards": [LENGTH, constant("correct", 1, 0)]}, [True] * 3),
        ({"rewards": [constant("a", {"correct": 0, "b": 1})]}, [False] * 3),
        ({"rewards": [LENGTH, constant("correct", 1)], "solved_by": "length"}, [False, True, True]),
        ({"rewards": [LENGTH | {"weight": 9}], "solved_by": "length", "solved_threshold": 7}, [False, False, True]),
        ({"rewards": [LENGTH | {"weight": 0.1}, constant("a", 0.7)], "solved_threshold": 0.8}, [False, True, True]),
        ({"reward": LENGTH["function"], "solved_threshold": 1, "reward_noise": 9}, [False, True, True]),
    ],
)
def test_what_counts_as_solved(env, expected):
    assert solved([group_of(["", "a", "abcdefg"], env)]) == (expected and [expected])


def test_a_solved_by_that_only_the_code_could_confirm_is_reported(caplog):
    env = {"reward": f"{REWARDS}.constant", "options": {"reward": {"right": 1}}, "solved_by": "rihgt"}
    assert solved([group_of(["a"], env)]) == [[False]] and "Did you mean right?" in caplog.text


def test_rewards_add_to_a_steps_and_each_turn_shows_its_own():
    env = {"step": "nemo_rl.environments.toy.ask_for_the_secret", "rewards": [constant("a", 3, 0.5)]}
    (own,) = group_of(["?", "x"], env, gold="x", group_size=1, max_turns=2).trajectories
    assert (own.reward, own.components) == (2.5, {"a": 3})
    assert own.messages == [
        {"role": "assistant", "content": "?", "reward": 0},
        {"role": "tool", "content": "x"},
        {"role": "assistant", "content": "x", "reward": 2.5},
    ]


def listing(*entries, more=""):
    return f"env.letters={{reward:null,rewards:[{','.join(entries)}]{more}}}"


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("env.letters.rewards=[{function:a.b}]", "env.letters.rewards gives the rewards"),
        (listing("{function:a.b}", "{function:'c.py:b'}"), "Two rewards are called b"),
        (listing("{function:a.noise}"), "reward_noise is logged under that name"),
        (listing("{function:a.b,name:a/b}"), "A name has up to"),
        (listing("{function:a.b,weight:0}"), "Every weight is 0"),
        (listing("{function:a.b,wieght:2}"), r"Did you mean env.letters.rewards.0.weight"),
        (listing("{name:b}"), "function\n  This key is required"),
        (listing("a.b"), "a list of entries such as"),
        (listing("{function:a.b}", more=",options:{c:1}"), "has its own"),
        (listing("{function:a.b}", more=",math_verify_impl:dapo_math_verify"), "list nemo_rl.environments.math.dapo"),
        (listing("{function:a.right}", more=",solved_by:rihgt"), "Did you mean right"),
    ],
)
def test_a_recipe_that_makes_no_sense_is_refused(override, expected):
    with pytest.raises(UserError, match=expected):
        tiny(override)


def test_an_entry_is_overridden_by_its_number_and_only_a_weighted_math_grader_filters_rows():
    entries = listing("{function:a.b}", f"{{function:{MATH['function']},weight:0}}")
    config = tiny(entries, "+env.letters.rewards.0.options.limit=3")
    assert config.env["letters"].rewards[0].options == {"limit": 3} and not config.env["letters"].grades_math
    assert config.functions()["env.letters.rewards.0.function"] == "a.b"
    assert tiny(entries, "env.letters.rewards.1.weight=0.5").env["letters"].grades_math
