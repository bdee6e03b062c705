"""`nemo-rl score`, and what `check` says of a recipe's functions."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.functions import check_functions
from nemo_rl.checking.verdict import judge
from nemo_rl.cli.score import score
from nemo_rl.config import load_config
from nemo_rl.config.import_paths import import_function
from nemo_rl.config.recipe import read_despite_mistakes
from nemo_rl.data.examples import load_examples
from nemo_rl.errors import UserError
from nemo_rl.planning.hardware import GPUS
from nemo_rl.tracking.samples import LoggedSample, write_samples
from tests.support.recipes import ROOT, TINY

TOOL = f"{TINY}-tool"
OLD_RUN = ROOT / "tests/fixtures/run_format_1/log_dir"
CODE = r"""
import time
print("imported")

def right(attempt):
    return float(attempt.answer.rstrip("}").endswith(attempt.gold.lower()))

def boxed(completions, **kwargs):
    return [float("\\boxed{" in text) for text in completions]

def brief(attempt, limit=9):
    return float(len(attempt.response) <= limit)

def broken(attempt):
    return attempt.row["levle"]

def flaky(data_source, solution_str, ground_truth, extra_info=None):
    return 1 / (ground_truth != "rome")

def endless(attempt):
    while True:
        try:
            time.sleep(9)
        except Exception:
            pass

def stops(attempt):
    breakpoint()
    return 1
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Writes a recipe with these of the functions in CODE."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_scores.py").write_text(CODE)
    Path("towns.csv").write_text("input,output\nFrance?,paris\nItaly?,rome\nPeru?,Lima\n")

    def write(*entries, **env):
        entries = [{"function": entry} if isinstance(entry, str) else entry for entry in entries]
        env["rewards"] = [entry | {"function": f"own_scores.py:{entry['function']}"} for entry in entries]
        data = {"_override_": True, "train": {"data_path": "towns.csv", "env_name": "towns"}}
        settings = {"defaults": TINY, "data": data, "env": {"towns": env}}
        Path("mine.yaml").write_text(json.dumps(settings))
        return "mine.yaml"

    yield write
    sys.modules.pop("own_scores", None)
    import_function.cache_clear()


def words(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_golds_are_written_as_the_rewards_want_and_faults_are_named(recipe, capsys):
    score(recipe("right", "boxed", {"function": "brief", "weight": 0.5, "options": {"limit": 20}}))
    output = words(capsys)
    assert r"3 of 3 rows, with each gold written as \boxed{{gold}}" in output
    assert "right 1 0.6667 0 boxed 1 1 0 brief 0.5 1 1 (reward) 2.167 0.5" in output
    assert "warning: 1 of 3 golds earn nothing from right: towns.csv:4 ('Lima')" in output
    assert "warning: An empty response earns 1 from brief on towns.csv:2" in output and output.count("warning") == 2
    score(recipe("boxed"), gold_as="It is {gold}")
    assert "warning: All 3 golds earn no reward" in words(capsys)


def test_typed_responses_are_scored_on_the_chosen_row(recipe, capsys):
    config = recipe("right", {"function": "boxed", "weight": 0.25}, solved_by="right")
    score(config, response=[r"\boxed{rome}", "paris\x1b"], row="3")
    output = words(capsys)
    assert "towns.csv:3" in output and "right 1 1 boxed 0.25 1 (solved) 1 (reward) 1.25" in output
    assert r"'paris\x1b' weight value right 1 0 boxed 0.25 0 (solved) 0 (reward) 0" in output
    score(TOOL, response=["?"])
    assert "The step replies as tool" in words(capsys)


@pytest.mark.parametrize(
    ("function", "expected"),
    [("broken", 'in broken return attempt.row["levle"]'), ("endless", "no answer within 0.1 s")],
)
def test_a_failure_shows_its_traceback_and_fails_the_command(function, expected, recipe, capsys):
    with pytest.raises(typer.Exit) as ended:
        score(recipe("right", function, timeout_s=0.1), response=["a", "b"])
    output = words(capsys)
    assert f"The reward {function} of env.towns failed on 2 response(s), first on towns.csv:2" in output
    assert expected in output and ended.value.exit_code == 1


def test_samples_are_compared_with_what_they_earned_even_if_their_rows_have_moved(recipe, capsys):
    def sample(group, prompt, response, right):
        return LoggedSample(
            group=group, prompt=prompt, response=response, finish_reason="stop", reward=right, row="towns.csv:2"
        ).model_copy(update={"components": {"right": right}})

    samples = [sample(0, "Italy?", "rome", 1), sample(0, "Italy?", r"\boxed{rome}", 0), sample(1, "Gone?", "a", 0)]
    write_samples(path := Path("train_data_step3.jsonl"), samples)
    score(recipe("right", {"function": "boxed", "weight": 0}), samples=path)
    output = words(capsys)
    assert "1 of 2 samples changed" in output and "right 1 0.5 1 1 boxed 0 - 0.5 - (reward) 0.5 1 1" in output
    assert "towns.csv:3, in train_data_step3.jsonl: right 0 -> 1, reward 0 -> 1" in output
    assert "1 samples are left out, since no row" in output


def test_a_step_answers_each_logged_turn_again(tmp_path, capsys):
    example = load_examples(load_config(TOOL)).train[0]
    asked = [{"role": "assistant", "content": "?", "reward": 0}, {"role": "tool", "content": example.gold}]
    turns = [*asked, {"role": "assistant", "content": example.gold, "reward": 0}]
    fields = {"group": 0, "prompt": example.messages[-1]["content"], "row": example.place, "finish_reason": "stop"}
    sample = LoggedSample(response=f"?\n{example.gold}\n{example.gold}", reward=0, messages=turns, **fields)
    write_samples(path := tmp_path / "responses.jsonl", [sample])
    score(TOOL, samples=path)
    assert "reward 0 -> 1" in words(capsys)


def test_version_1_samples_are_matched_by_their_prompts(capsys):
    count = sum(len(path.read_text().splitlines()) for path in OLD_RUN.glob("*/*_data_step*.jsonl"))
    score(str(OLD_RUN / "exp_001/config.yaml"), samples=OLD_RUN)
    assert f"0 of {count} samples changed" in words(capsys)
    wins = sum(path.read_text().count('"reward":1.0') for path in OLD_RUN.glob("*/*_data_step*.jsonl"))
    score(str(OLD_RUN / "exp_001/config.yaml"), ["env.letters.reward=tests.support.rewards.zero"], samples=OLD_RUN)
    assert f"{wins} of {count} samples changed" in words(capsys)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"row": "2"}, "Add --response"),
        ({"response": ["a"], "row": "9"}, "from towns.csv:2 to towns.csv:4"),
        ({"response": ["a"], "samples": OLD_RUN}, "no meaning with --response"),
        ({"gold_as": "It is"}, "no place for the gold"),
        ({"dataset": "twons"}, "Did you mean towns"),
        ({"samples": OLD_RUN}, "none can be scored"),
    ],
)
def test_a_mistake_in_the_options_is_refused(options, expected, recipe):
    with pytest.raises(UserError, match=expected):
        score(recipe("right"), **options)


@pytest.mark.slow
def test_a_debugger_stops_in_a_reward_past_its_time_limit_and_nothing_heavy_is_imported(recipe):
    code = "import sys, nemo_rl.cli.score as s; s.score('mine.yaml', response=['a'])\n"
    code += "assert not {'torch', 'ray', 'transformers'} & set(sys.modules)"
    recipe("stops", timeout_s=0.2)
    typed = "import time; time.sleep(0.4)\np attempt.gold\nc\n"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONBREAKPOINT": ""}
    result = subprocess.run([sys.executable, "-c", code], input=typed, capture_output=True, text=True, env=environment)
    assert result.returncode == 0 and "'paris'" in result.stdout, result.stderr


def test_check_reports_every_function_and_prints_nothing_of_theirs(recipe, capsys):
    config = recipe("rihgt", {"function": "brief", "options": {"limt": 1}}, "right", tools=["own_scores.py:right"])
    errors = check_functions(read_despite_mistakes(config, ["grpo.max_rollout_turns=2"])).errors
    assert [(problem.key.removeprefix("env.towns."), problem.remedy[:18]) for problem in errors] == [
        ("rewards.0.function", "Did you mean right"),
        ("rewards.1.options.limt", "Did you mean limit"),
        ("tools.0", "Give it type hints"),
    ]
    assert capsys.readouterr().out == ""


def test_a_package_that_a_laptop_lacks_is_a_warning_for_check_and_an_error_for_score(recipe):
    config = recipe("right")
    Path("own_scores.py").write_text("import only_on_the_cluster.graders\n")
    report = check_functions(read_despite_mistakes(config))
    assert not report.errors and "imports only_on_the_cluster, which this machine lacks" in report.warnings[0].cause
    assert check_functions(read_despite_mistakes(config, ["env.towns.rewards.0.function=own_scors.right"])).errors
    with pytest.raises(UserError, match=r"Traceback(.|\n)*import only_on_the_cluster(.|\n)*Install"):
        score(config)


def test_an_inherited_environment_that_is_no_longer_used_gets_no_warning():
    assert [w.key for w in judge(Subject(TOOL), GPUS["H100"]).warnings if w.key.startswith("env.")] == []


def test_a_failure_counts_as_it_does_in_training_and_a_wrong_solved_by_is_named(recipe, capsys):
    with pytest.raises(typer.Exit):
        score(recipe("flaky", solved_by="flaky/acc"))
    output = capsys.readouterr().out
    assert re.search(r"flaky +1 +0.6667", output) and re.search(r"\(failed\) +0.3333", output)
    assert "no reward is called flaky/acc" in output and "--gold-as" not in output


def test_a_row_of_several_lines_goes_by_its_first(recipe, capsys):
    name = recipe("right")
    Path("towns.csv").write_text('input,output\n"The capital\nof France?",paris\nItaly?,rome\n')
    score(name, row="towns.csv:2", response=["paris"])
    score(name, row="towns.csv:4", response=["paris"])
    assert re.findall(r"gold: '(\w+)'", capsys.readouterr().out) == ["paris", "rome"]


def test_no_verified_fix_turns_a_branch_into_a_new_run():
    (error,) = judge(Subject(TINY, ["checkpointing.resume_from=results/none/step_3"]), GPUS["H100"]).diagnosis.errors
    assert not error.verified
