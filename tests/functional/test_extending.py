"""A user's own loss, advantage estimator and episode runner, and debugging them in one process."""

import os
import re
from functools import partial

import pytest

from tests.support import one_process
from tests.support.recipes import ROOT, SHORT, TINY, command, read_metrics, run, series

GUIDE = (ROOT / "docs/extending.md").read_text().partition("## Your own model family")[0]
KEYS = {"loss": "loss_fn.custom", "estimator": "grpo.adv_estimator.custom", "runner": "env.letters.episode_runner"}


def test_the_guides_files_and_commands_work(tmp_path):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", GUIDE, re.S):
        assert len(text.splitlines()) < 20
        with (tmp_path / name).open("a") as file:
            file.write(text)
    for arguments in re.findall(r"^uv run nemo-rl (.*)$", GUIDE, re.M):
        one_process.run(*arguments.split(), *SHORT[1:], prepare=partial(os.chdir, tmp_path))
    once, twice = (read_metrics(tmp_path / "logs" / name) for name in ("mine", "twice"))
    assert series(once, "train/custom/ratio_max") == pytest.approx([1] * 3, abs=1e-3)
    assert series(once, "train/custom/clipped") == [0] * 3 and min(series(once, "train/grad_norm")) > 0
    assert 0 < max(series(once, "train/advantages/max")) <= 1.02  # GRPO's reach 2.4
    assert series(twice, "train/avg_turns_per_sample")[0] > 1.2 > series(once, "train/avg_turns_per_sample")[0]


def test_our_own_functions_work_by_their_import_paths(tmp_path):
    ours = re.findall(r"\| `(?:loss_fn|grpo|env)\S+` \| `(\S+)` \|", GUIDE)
    named = one_process.train(tmp_path / "a", *map("{}={}".format, KEYS.values(), ours), "grpo.max_num_steps=1")[0]
    default = one_process.train(tmp_path / "b", "grpo.max_num_steps=1")[0]
    for name in ("train/loss", "train/grad_norm", "train/advantages/max", "train/reward"):
        assert named[name] == pytest.approx(default[name], rel=1e-4) and default[name]


@pytest.mark.parametrize(
    ("part", "source", "status", "expected"),
    [
        ("loss", "def f(batch, clip): pass", 2, "missing a required argument: 'clip'"),
        ("loss", "def f(batch): return batch.advantage", 1, r"loss_fn.custom raised AttributeError.*mine.py:2"),
        ("loss", "def f(batch): return batch.logprobs", 1, "returned a Tensor"),
        ("loss", "def f(batch): return LossOutputs(batch.logprobs.mean())", 1, r"per_token is \[\]"),
        ("loss", "def f(batch): return LossOutputs(batch.advantages)", 1, "has no gradient"),
        ("estimator", "def f(batch): return batch.rewards[1:]", 1, "Return 32 finite numbers"),
        ("estimator", "def f(batch): return batch.rewards * float('nan')", 1, "NaN or infinity"),
        ("estimator", "def g(batch): pass", 2, "cannot be imported"),
        ("runner", "def f(episode): pass", 2, "not an async function"),
        ("runner", "async def f(episode): pass", 1, "without a response"),
        ("runner", "async def f(e): await e.generate(); await e.generate()", 1, r"must follow an append.*mine.py:2"),
    ],
)
def test_a_mistake_in_a_users_function_gets_one_message(tmp_path, part, source, status, expected):
    (tmp_path / "mine.py").write_text(f"from nemo_rl.losses import LossOutputs\n{source}\n")
    errors = one_process.failure(tmp_path, f"{KEYS[part]}={tmp_path}/mine.py:f", status=status)
    assert re.search(expected, errors) and "Traceback" not in errors and KEYS[part] in errors, errors


@pytest.mark.slow
def test_a_breakpoint_stops_in_a_reward_and_in_a_loss_and_quitting_ends_the_run(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from nemo_rl.losses import grpo_loss\n"
        "seen = []\n"
        "def reward(attempt):\n"
        "    seen.append(attempt)\n"
        "    if len(seen) == 1:\n"
        "        breakpoint()\n"
        "    return len(seen) % 2\n"
        "def loss(batch):\n"
        "    breakpoint()\n"
        "    return grpo_loss(batch)\n"
    )
    overrides = ["cluster.in_process=true", "env.letters.reward=mine.py:reward", "loss_fn.custom=mine.py:loss"]
    typed = "p 'gold is ' + attempt.gold\nc\np batch.logprobs.requires_grad, len(seen)\nq\n"
    result = run(command("logs", *SHORT, *overrides), cwd=tmp_path, input=typed)
    assert re.search(r"'gold is [a-d]'.*\(True, 32\)", result.stdout, re.S), result.stdout + result.stderr
    assert result.returncode == 130 and "step 1/" not in result.stdout and "Traceback" not in result.stderr


def test_a_loss_that_changes_its_inputs_in_place_changes_nothing_else(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from nemo_rl.losses import LossOutputs\n"
        "def plain(batch): return LossOutputs(-batch.advantages * batch.logprobs)\n"
        "def in_place(batch):\n"
        "    batch.old_logprobs.sub_(batch.sampler_logprobs), batch.sampler_logprobs.zero_()\n"
        "    return plain(batch)\n"
    )
    plain, in_place = (
        one_process.train(tmp_path / name, f"loss_fn.custom={tmp_path}/mine.py:{name}", "grpo.max_num_steps=1")[0]
        for name in ("plain", "in_place")
    )
    for name in ("train/loss", "train/grad_norm", "train/token_mult_prob_error"):
        assert in_place[name] == plain[name] != 0


@pytest.mark.slow
def test_quitting_the_debugger_in_a_reward_stops_no_second_time(tmp_path):
    (tmp_path / "mine.py").write_text("def reward(attempt):\n    breakpoint()\n    return 1\n")
    overrides = ["cluster.in_process=true", "env.letters.reward=mine.py:reward"]
    result = run(command("logs", *SHORT, *overrides), cwd=tmp_path, input="q\n")
    assert (result.returncode, result.stdout.count("(Pdb)")) == (130, 1), result.stdout + result.stderr


def test_one_process_refuses_a_recipe_that_needs_more(tmp_path):
    errors = one_process.failure(tmp_path, "cluster.cpu_ranks=2", status=2)
    assert "Set cluster.cpu_ranks=1, or turn it off" in errors


def test_a_run_whose_data_ends_in_dynamic_sampling_still_validates(tmp_path):
    """Only the first of the two batches has rewards that differ."""
    rows = "".join(f'{{"input": "ab{"c" * n}", "output": "{n < 4}"}}\n' for n in range(8))
    (tmp_path / "rows.jsonl").write_text(rows)
    (tmp_path / "held.jsonl").write_text('{"input": "ba", "output": "True"}\n')
    (tmp_path / "mine.py").write_text("def f(a): return (a.gold == 'True') * sum(a.response.encode()) / 999")
    data = f"dataset_name:ResponseDataset,data_path:'{tmp_path}/rows.jsonl',split_validation_size:0"
    overrides = [f"data={{shuffle:false,train:{{{data}}}}}", f"env.letters.reward={tmp_path}/mine.py:f"]
    overrides += [f"data.validation={{data_path:'{tmp_path}/held.jsonl',env_name:letters}}"]
    overrides += ["grpo={max_num_steps:9,use_dynamic_sampling:true,val_at_end:true}"]
    trained, validated = one_process.train(tmp_path / "logs", *overrides, recipe=TINY)
    assert trained["step"] == validated["step"] == 1 and "train/loss" in trained and "validation/reward" in validated
