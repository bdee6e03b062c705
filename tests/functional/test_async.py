"""Whole runs whose engines are ahead of the policy, and whole runs of several turns."""

import json
import re

import pytest

from nemo_rl.records.dump import read_dump
from tests.support import one_process
from tests.support.recipes import NEMO_RL, REPLAY, ROOT, TINY, lora, read_metrics, run, series
from tests.support.rollouts import episodes

pytestmark = pytest.mark.slow

ASYNC, TOOL = f"{TINY}-async", f"{TINY}-tool"
LONG = [
    "policy.generation={max_new_tokens:12,stop_token_ids:[]}",
    "env.letters.reward=nemo_rl.environments.toy.coin_flip",
]


def results(metrics):
    return [{name: value for name, value in row.items() if name.startswith(("train/", "valid"))} for row in metrics]


def test_with_no_lead_the_run_is_the_synchronous_one(tmp_path):
    both = [
        one_process.train(tmp_path / str(n), override, "grpo.max_num_steps=3", recipe=ASYNC)
        for n, override in enumerate(["grpo.async_grpo.max_trajectory_age_steps=0", "grpo.async_grpo.enabled=false"])
    ]
    assert results(both[0]) == results(both[1])
    recorded = json.loads((ROOT / "tests/fixtures/synchronous_metrics.json").read_text())
    for name, values in recorded.items():
        assert series(both[0], name) == pytest.approx(values, rel=1e-3)


@pytest.mark.parametrize(
    ("age", "overrides"),
    [
        pytest.param(1, ["grpo.async_grpo.in_flight_weight_updates=false"], marks=pytest.mark.nightly),
        (2, ["grpo.async_grpo=null", "+async_rl={sampler:{max_lookahead_versions:2},max_inflight_prompts:6}", *lora()]),
    ],
)
def test_no_token_is_older_than_the_limit_and_a_resume_skips_and_repeats_no_prompt(tmp_path, age, overrides):
    saving = f"checkpointing={{enabled:true,checkpoint_dir:'{tmp_path}/saved',save_period:3,keep_top_k:null}}"
    overrides = [*overrides, *LONG, *REPLAY, saving, f"grpo.rollout_dumps.write_dir={tmp_path}/dumps"]
    one_process.train(tmp_path, *overrides, "grpo.max_num_steps=4", recipe=ASYNC)
    (tmp_path / "saved/step_4").rename(tmp_path / "lost")  # step 3 was saved while later prompts were under way
    metrics = one_process.train(tmp_path, *overrides, "grpo.max_num_steps=7", recipe=ASYNC)
    steps = {step: read_dump(tmp_path / f"dumps/step_{step}.parquet")[1] for step in range(1, 8)}
    assert [row.trajectory.group for rows in steps.values() for row in rows[::8]] == list(range(28))
    ages = [step - 1 - min(row.trajectory.versions.min() for row in rows) for step, rows in steps.items()]
    assert ages == series(metrics, "train/max_trajectory_age") and 0 < max(ages) <= age
    assert max(series(metrics, "train/fresh_logprob_error")) < 1e-3


def test_the_allowance_for_age_does_not_hide_an_engine_that_samples_wrongly(tmp_path):
    lenient = "policy.generation.guard.max_drift_per_step=99"
    errors = one_process.failure(tmp_path, lenient, "grpo.max_num_steps=9", recipe=ASYNC, engine="faults:WarmsUp")
    assert "version 3 failed: engine 0 and the trainer disagree on tokens that it has just sampled" in errors


def test_drift_beyond_the_allowance_names_its_key(tmp_path):
    errors = one_process.failure(tmp_path, "policy.generation.guard.max_drift_per_step=0", recipe=ASYNC)
    assert "moved far in the 1 step(s)" in errors and "guard.max_drift_per_step" in errors


@pytest.mark.parametrize("recipe", [ASYNC, TOOL])
@pytest.mark.nightly
def test_the_tiny_glm_learns(tmp_path, recipe):
    goal = "grpo={val_period:5,stop_at_validation_metric:reward,stop_at_validation_threshold:0.85}"
    one_process.run(*one_process.training(tmp_path, goal, recipe=recipe))
    reward = series(read_metrics(tmp_path), "validation/reward")
    assert reward[0] < 0.25 and reward[-1] >= 0.85


def test_a_mix_of_a_plain_and_a_multi_turn_environment(tmp_path):
    sources = (
        "{dataset_name:SecretLetter,env_name:secret,weight:3},{dataset_name:CommonestLetter,env_name:letters,weight:1}"
    )
    mix = ["~data.train", f"+data.train=[{sources}]", "+data.default={split_validation_size:0.002}"]
    overrides = ["env.secret.step=tests.support.rewards.chatter", "grpo={max_rollout_turns:3,val_at_end:true}", *REPLAY]
    last = one_process.train(tmp_path, *mix, *overrides, recipe=TOOL)[-1]
    assert [last[f"train/env/{name}/share"] for name in ("secret", "letters")] == [0.75, 0.25]
    assert [last[f"train/env/{name}/avg_turns_per_sample"] for name in ("secret", "letters")] == [3, 1]
    assert last["train/global_valid_toks"] == 8 * (3 * 3 + 1) and "validation/env/letters/accuracy" in last
    assert last["train/token_mult_prob_error"] < 1.001 and last["train/router_replay/rerouted_share"] == 0


@pytest.mark.nightly
def test_the_guides_files_and_commands_work(tmp_path):
    guide = (ROOT / "docs/environments.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+\.(?:py|yaml))\n(.*?)```", guide, re.S):
        with (tmp_path / name).open("a") as file:
            file.write(text)
    commands = re.findall(r"^uv run (python \S+|nemo-rl .*)$", guide, re.M)
    for program, *arguments in map(str.split, commands):
        result = run([*(NEMO_RL if program == "nemo-rl" else NEMO_RL[:1]), *arguments], cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
    last = read_metrics(tmp_path / "rehearsal" / "logs")[-1]
    assert last["train/env/game/avg_turns_per_sample"] > 1 and last["train/env/orders/share"] > 0

    (tmp_path / "mine.py").rename(tmp_path / "guided.py")  # a real model's part is played by a script
    game = {"step": f"{tmp_path}/guided.py:guess", "options": {"cost": 0.25}}
    guesses = iter(["1", "9", "3"])
    (own,), _ = episodes(lambda _: next(guesses), ["q"], game, row={"secret": 3}, max_turns=7)
    assert own.reward == 0.5 and "Lower. That was try 2." in own.text
    orders = {"tools": [f"{tmp_path}/guided.py:stock"], "reward": f"{tmp_path}/guided.py:right"}
    call = '<tool_call>{"name": "stock", "arguments": {"item": 12}}</tool_call>'
    (own,), _ = episodes(lambda text: text.partition("tool: ")[2][:1] or call, ["q"], orders, gold="5", max_turns=2)
    assert own.reward == 1
