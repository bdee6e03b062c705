"""Rewards with TRL's and verl's signatures. The expected scores are those that the libraries' manuals give."""

import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.environment import Environment
from nemo_rl.errors import RunError, UserError
from nemo_rl.rollout.scores import named_rewards, solved
from tests.support.rollouts import group_of

PORTED = "tests.support.ported_rewards"
THOUGHTS = ["<think>\nSo.\n</think>\nYes.", "<think>\nSo.\nYes."]
GSM8K = ["#### 1,200", "#### 7 #### 12", "1200"]


def rewards(*entries):
    return {"rewards": [entry | {"function": f"{PORTED}.{entry['function']}"} for entry in entries]}


@pytest.mark.parametrize(
    ("function", "responses", "settings", "expected"),
    [
        ("tokens", ["abc", ""], {}, [4, 1]),  # with the stop token, as in TRL
        ("characters", [" blue.", " in the sky."], {}, [6, 12]),
        ("thinks_first", THOUGHTS, {"is_chat": True}, [1, 0]),
        ("boxed", [r"So \boxed{2}.", r"So \boxed{6}."], {"row": {"ground_truth": "2"}, "gold": "6"}, [1, 0]),
        ("boxed", [r"So \boxed{2}.", r"So \boxed{6}."], {"gold": "6"}, [0, 1]),
        ("says_anything", ["a", ""], {}, [1, 0]),
        ("repetition", ["abcdef", "aaaaaa"], {"max_new_tokens": 5}, [0, -0.75]),
        ("shortest", ["abc", "a", "ab"], {}, [0, 1, 0]),
        ("hundredths", ["a" * 25], {}, [0.25]),
        ("after_hashes", GSM8K, {"gold": "1200"}, [1, 0, 0]),
        ("with_details", ["Answer: 3", "Answer: 4"], {"gold": "3"}, [1, -1]),
        ("takes_prompts_as_an_option", ["ab"], {}, [2]),
    ],
)
def test_the_documented_examples_give_their_documented_scores(function, responses, settings, expected):
    assert group_of(responses, {"reward": f"{PORTED}.{function}"}, **settings).rewards == expected
    doubled = group_of(responses, rewards({"function": function, "weight": 2}), **settings)
    assert doubled.rewards == [2 * value for value in expected]
    assert [own.components[function] for own in doubled.trajectories] == expected


def test_all_signatures_run_together_in_workers():
    names = ("tokens", "says_anything", "hundredths", "with_details", "logs")
    group = group_of(["3", ""], rewards(*({"function": name} for name in names)), gold="3", inline=False)
    assert group.rewards == pytest.approx([2 + 1 + 0.01 + 1, 1 - 1])
    assert group.trajectories[0].components["logs/group"] == 2


def test_a_reward_that_does_not_apply_is_left_out_of_the_sum_and_of_its_mean():
    env = rewards({"function": "for_math"}, {"function": "for_code", "weight": 3})
    groups = [group_of(["4", "4", "4", "5"], env, row={"task": task}) for task in ("math", "code")]
    assert [group.rewards for group in groups] == [[1, 1, 1, -1], [3, 3, 3, -3]]
    assert named_rewards(groups) == {"for_code": 0.5, "for_math": 0.5}


def test_a_response_that_no_reward_applies_to_is_not_trained_on_and_is_no_failure(caplog):
    env = rewards({"function": "returns", "options": {"result": [None, 1]}}) | {"max_failure_rate": 0}
    first, second = group_of(["a", "b"], env).trajectories
    assert (first.reward, second.reward) == (None, 1) and "returned None" in first.error
    assert "returned None for 1 of 2 responses" in caplog.text
    with pytest.raises(RunError, match="No response of a batch has a reward"):
        group_of(["a"], rewards({"function": "for_math"}), row={"task": "code"})


@pytest.mark.parametrize(("is_chat", "conversational"), [(False, None), (True, None), (False, True), (True, False)])
def test_trl_gets_text_or_messages_and_what_it_logs_is_kept(is_chat, conversational):
    env = rewards({"function": "logs", "conversational": conversational})
    own = group_of(["a", "b"], env, is_chat=is_chat, row={"prompt": "q", "level": 3}).trajectories[1]
    as_messages = ([{"role": "user", "content": "q"}], [{"role": "assistant", "content": "b"}])
    seen = as_messages if (is_chat if conversational is None else conversational) else ("q", "b")
    assert own.extras == {"logs/seen": repr(seen), "logs/columns": "completion_ids level"}
    assert own.components == {"logs": 0, "logs/group": 2, "logs/half": 0.5}


def test_verl_gets_its_columns_as_stored_and_only_the_score_is_trained_on():
    env = {"reward": f"{PORTED}.with_details"}
    row = {"data_source": "nq", "reward_model": {"ground_truth": {"target": ["x"]}}, "extra_info": {"index": 7}}
    (own,) = group_of(["x"], env, row=row).trajectories
    assert own.extras == {"given": repr(("nq", {"target": ["x"]}, {"index": 7, "num_turns": 2}))}
    group = group_of(["3", "4"], env, gold="3")
    assert group.trajectories[0].extras == {"given": repr(("set", "3", {"level": 3, "num_turns": 2}))}
    assert (group.rewards, named_rewards([group]), solved([group])) == ([1, -1], {"acc": 0.5}, [[True, False]])


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        *(
            ({"function": "returns", "options": {"result": bad}}, "not a list of 2")
            for bad in (1, [1], "ab", {1: 1, 2: 2})
        ),
        ({"function": "returns", "options": {"result": [1, float("nan")]}}, "holds nan"),
        ({"function": "without_a_score"}, "a dict with one as its score"),
        ({"function": "for_math"}, "no column task. Its columns are: level"),
        ({"function": "thinks_first"}, "conversational: true"),
    ],
)
def test_a_result_of_another_shape_is_a_failure(entry, expected):
    with pytest.raises(RunError, match=f"The reward {entry['function']} of env.mine failed(.|\n)*{expected}"):
        group_of(["a", "b"], rewards(entry))


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"function": "returns", "options": {"reslt": 1}}, "Did you mean result"),
        ({"function": "shortest", "options": {"scale": 1}}, "unexpected keyword argument 'scale'"),
        ({"function": "characters", "options": {"completions": 1, "prompts": 2}}, "cannot be called"),
        ({"function": "hundredths", "options": {"ground_truth": 1}}, "The run gives"),
        ({"function": "hundredths", "conversational": True}, "TRL's signature"),
        ({"function": "Repetition"}, "It is a class"),
        ({"function": "re"}, "It is a module"),
    ],
)
def test_what_cannot_be_called_is_refused_at_the_start(entry, expected):
    with pytest.raises(UserError, match=expected):
        Environment("mine", EnvConfig(**rewards(entry)), inline=True)
