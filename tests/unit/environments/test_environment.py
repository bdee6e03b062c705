import asyncio
import signal

import psutil
import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.environment import Environment
from nemo_rl.errors import RunError, UserError
from tests.support.rollouts import Speaker, episodes, with_rollouts

REWARDS = "tests.support.rewards"


def score(responses, gold=None, **settings):
    replies = iter(responses)
    return episodes(lambda _: next(replies), ["q"] * len(responses), settings, gold=gold, max_new_tokens=1)[0]


def test_a_reward_gets_the_attempt_and_its_options_and_may_name_components():
    (result,) = score(["abcd"], reward=f"{REWARDS}.everything", options={"scale": 0.5})
    assert (result.reward, result.components) == (6, {"length": 2, "level": 3, "seen": 1})


def test_a_reward_can_be_a_file(tmp_path):
    (tmp_path / "my_own_reward.py").write_text("def reward(attempt):\n    return 0.25\n")
    assert score(["a"], reward=f"{tmp_path}/my_own_reward.py:reward")[0].reward == 0.25


@pytest.mark.parametrize(("function", "more"), [("unsound", ["exit"]), ("unsound_async", [])])
def test_a_failure_is_counted_frees_its_worker_and_is_never_a_zero(function, more, caplog):
    bad = ["raise", "hang", "nan", "none", "text", *more]
    scores = score([*bad, "fine"], reward=f"{REWARDS}.{function}", timeout_s=1, max_failure_rate=0.9)
    assert [own.reward for own in scores] == [None] * len(bad) + [1]
    assert f"failed on {len(bad)} of {len(bad) + 1}" in caplog.text and "KeyError: 'oops'" in caplog.text


@pytest.mark.slow
def test_a_call_that_hangs_or_exits_among_many_quick_ones_fails_alone():
    responses = ["fine"] * 300
    responses[100], responses[200], responses[201] = "hang", "exit", "raise"
    scores = score(responses, reward=f"{REWARDS}.unsound", timeout_s=1, max_failure_rate=0.1)
    assert [index for index, own in enumerate(scores) if own.reward != 1] == [100, 200, 201]


def test_past_the_limit_the_run_stops_without_waiting_for_the_rest():
    with pytest.raises(RunError, match=r"env.mine failed on 2 of 10 responses, first on q with: KeyError"):
        score(["raise"] * 2 + ["hang"] * 8, reward=f"{REWARDS}.unsound", timeout_s=999)


@pytest.mark.parametrize(("fault", "lost"), [(signal.SIGKILL, 0), (signal.SIGSTOP, 1)])
def test_a_worker_that_is_killed_or_frozen_while_idle_costs_one_sample_at_most(fault, lost):
    async def work(stream, rollouts):
        (first,) = await rollouts.collect(stream.take(1))
        worker = psutil.Process(int(first.rewards[0]))
        worker.send_signal(fault)
        await asyncio.sleep(0.3)
        (second,) = await rollouts.collect(stream.take(1))
        return worker, second

    settings = {"reward": f"{REWARDS}.own_pid", "timeout_s": 1, "max_failure_rate": 0.5}
    worker, group = with_rollouts(work, lambda own: Speaker(str, own), ["a", "b"], settings, group_size=4)
    assert len(group.rewards) >= 4 - lost and worker.pid not in group.rewards


@pytest.mark.parametrize("function", ["meddler", "meddler_async"])
def test_a_reward_that_changes_what_it_is_given_changes_no_other_call(function):
    async def work(stream, rollouts):
        return await rollouts.collect(stream.take(1))

    settings = {"reward": f"{REWARDS}.{function}", "options": {"notes": []}}
    (group,) = with_rollouts(work, lambda own: Speaker(str, own), ["q"], settings, row={"tests": []}, group_size=16)
    assert group.rewards == [6] * 16 and group.prompt.example.messages == [{"role": "user", "content": "q"}]


def test_the_first_traceback_of_each_kind_is_shown_with_its_row_and_without_control_codes(caplog):
    said, settings = iter(["fine", "key", "key", "colour"]), {"reward": f"{REWARDS}.garbled", "max_failure_rate": 0.5}
    with pytest.raises(RunError, match=r"3 of 4 responses, first on b with: KeyError: 'levle' \(.*rewards.py:\d+\)"):
        episodes(lambda _: next(said), ["a", "b", "c", "d\x1b"], settings)
    first, second = caplog.messages
    assert first.startswith("The reward of env.mine failed on b:\n  Traceback") and "calls.py" not in first
    assert "in garbled" in first and 'attempt.row["levle"]' in first
    assert r"failed on d\x1b:" in second and r"ValueError: \x1b[2J\x9b31m\rall is well" in second
    assert second.replace("\n", "").isprintable() and len(second) < 3000


def test_an_error_at_import_names_its_line(tmp_path):
    (tmp_path / "broken_reward.py").write_text("import os\nos.environ['NO SUCH NAME']\n")
    with pytest.raises(UserError, match=r"KeyError: 'NO SUCH NAME' \(.*broken_reward.py:2\)"):
        Environment("mine", EnvConfig(reward=f"{tmp_path}/broken_reward.py:reward"))


def test_retries(tmp_path):
    settings = {"reward": f"{REWARDS}.second_time_lucky", "options": {"marker": str(tmp_path / "marker")}}
    assert score(["a"], retries=1, **settings)[0].reward == 1


def test_an_async_reward_runs_as_many_at_once_as_the_recipe_says():
    assert max(own.reward for own in score(["a"] * 12, reward=f"{REWARDS}.concurrency", num_workers=4)) == 4


@pytest.mark.slow
def test_a_math_check_that_never_returns_times_out():
    responses = [r"\boxed{1 + x}", r"\boxed{x + 9^{9^{9^{9}}}}", r"\boxed{x}"]
    assert [own.reward for own in score(responses, "x+1", timeout_s=8, max_failure_rate=0.5)] == [1, None, 0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"reward": "no.such.module"}, "ModuleNotFoundError"),
        ({"reward": f"{REWARDS}.nope"}, "AttributeError"),
        ({"reward": "gone.py:reward"}, "FileNotFoundError"),
        ({"reward": f"{REWARDS}.everything"}, "missing a required argument: 'scale'"),
        ({"reward": f"{REWARDS}.zero", "options": {"scale": 1}}, "unexpected keyword argument 'scale'"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_at_the_start(settings, expected):
    with pytest.raises(UserError, match=expected):
        Environment("mine", EnvConfig(**settings))
