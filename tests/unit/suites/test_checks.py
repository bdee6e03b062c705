"""Checks, and the metrics that they read."""

import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest

from nemo_rl.errors import UserError
from nemo_rl.suites.expressions import Outcome, evaluate
from nemo_rl.suites.metrics import read_dump, read_events, read_log, write_dump
from nemo_rl.suites.verdict import SuiteVerdict, judge
from tests.support.recipes import ROOT

METRICS = {
    "r": {1: 0.1, 2: 0.2, 3: 0.6, 4: 0.7, 5: 9.0},
    "val": {0: 0.0, 10: 0.5, 20: 1.0},
    "nan": {1: 1.0, 2: math.nan, 3: 1.0},
    "empty": {},
}


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ('data["r"]["3"]', 0.6),
        ("data['r'][3]", 0.6),
        ('mean(data["r"])', 2.12),
        ('mean(data["r"], 2, 4)', 0.4),
        ('mean(data["r"], -2)', 4.85),
        ('mean(data["r"], -3, -1)', 0.65),
        ('mean(data["r"], ignore_top_p=0.2)', 0.4),
        ('mean(data["r"], ignore_top_p=1)', 0.1),
        ('median(data["r"], range_end=5)', 0.4),
        ('ratio_above(data["r"], 0.6)', 0.6),
        ('mean(data["val"])', 0.75),  # ranges start at step 1
        ('min(data["val"])', 0),
        ('mean(data["val"], -5)', 1),  # five steps, not five values
        ('-max(data["r"]["1"], 2) ** 2 + len(data["r"])', 1),
        ('mean(data["nan"], 3)', 1),
    ],
)
def test_a_check_has_the_value_that_nemo_rl_gives_it(expression, value):
    assert evaluate(f"abs({expression} - {value}) < 1e-9", METRICS).passed
    assert not evaluate(f"{expression} > {value} + 1e-9", METRICS).passed


@pytest.mark.parametrize("seed", range(5))
def test_random_checks_agree_with_python_over_numpy(seed):
    rng = random.Random(seed)
    values = np.array([rng.uniform(-2, 2) for _ in range(12)])

    def number(depth):
        """As a check writes it, and as numpy does."""
        start, end = sorted(rng.sample(range(1, 13), 2))
        if not depth:
            name, shift = rng.choice(["mean", "median"]), rng.choice([0, 13])
            ours = f'{name}(data["x"], {start - shift}, {end - shift})'
            return rng.choice(
                [(ours, f"np.{name}(x[{start - 1}:{end - 1}])"), (f'data["x"]["{end}"]', f"x[{end - 1}]")]
            )
        return joined(rng.choice(["{} + {}", "{} - {}", "({}) * {}", "abs({}) * -({})"]), number, depth - 1)

    def truth(depth):
        if not depth:
            return joined(rng.choice(["{} < {}", "{} >= {}", "{} < 0.5 <= {}", "{} > -1 > {}"]), number, 2)
        return joined(rng.choice(["{} and {}", "{} or {}", "not ({}) and ({})"]), truth, depth - 1)

    def joined(form, part, depth):
        return [form.format(*pair) for pair in zip(part(depth), part(depth), strict=True)]

    for ours, numpys in (truth(rng.randint(0, 2)) for _ in range(40)):
        expected = eval(numpys, {"np": np, "x": values})
        assert evaluate(ours, {"x": dict(enumerate(values.tolist(), start=1))}).passed == expected, ours


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ('max(data["vall"]) < 9', "no metric vall; the nearest is val"),
        ('len(data["empty"]) < 9', "no metric empty"),
        ('data["r"]["6"] != 1', "no step 6; its last is 5"),
        ('mean(data["r"], 6, 9) < 9', "no step from 6"),
        ('data["nan"]["2"] != 1', "NaN"),
        ('not max(data["nan"]) > 9', "NaN"),
        ('median(data["nan"]) < 9', "NaN"),
        ('ratio_above(data["nan"], 9) < 1', "NaN"),
        ('mean(data["nan"], ignore_top_p=0.5) < 9', "NaN"),
        ('1 / data["val"]["0"] > 0', "division by zero"),
        ("9 ** 9 ** 9 ** 9 > 0", "no value"),
        ("1e308 * 10 > 0", "infinite"),
    ],
)
def test_what_is_missing_or_not_a_number_fails_the_check(expression, cause):
    outcome = evaluate(expression, METRICS)
    assert not outcome.passed and cause in outcome.detail


def test_a_check_may_ask_whether_a_metric_exists():
    assert evaluate('"gpu" not in data or max(data["gpu"]) < 70', METRICS).passed
    assert not evaluate('"7" in data["r"]', METRICS).passed


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('os').getpid() > 0",
        "data.metrics == 1",
        "[x for x in data] == 1",
        "(lambda: 1)() == 1",
        'mean(data["r"])',
        'mean(data["r"]) and 1 < 2',
        'data["r"] > 1',
        "mean(3) > 1",
        'mean(data["r"], top=1) > 1',
        'mean(data["r"], ignore_top_p=5) > 1',
        "mean(**data) > 1",
        '"a" * 999999999999 == 1',
        "1 is 1",
        "1 % 2 < 1",
        'mean(data["r"] < 1',
        "",
        "1 <\0 2",
        "-" * 60 + "1 < 2",
        "(" * 900 + "1 < 2" + ")" * 900,
        "f(" + "-" * 1900 + "1) < 2",
        "1 < 2" + " " * 2000,
    ],
    ids=lambda text: text[:24],
)
def test_anything_else_is_refused(expression):
    with pytest.raises(UserError, match="This is not a check"):
        evaluate(expression, METRICS)


def test_a_log_becomes_nemo_rls_json_without_the_line_that_a_kill_cut_short(tmp_path):
    rows = '{"step": 0, "v": 0.1, "format_version": 1}\r\n\r\n{"step": 1, "train/loss": null, "v": 2}\n{"step": 2, "tr'
    (tmp_path / "metrics.jsonl").write_text(rows)
    write_dump(read_log(tmp_path / "metrics.jsonl"), tmp_path / "out/metrics.json")
    dumped = json.loads((tmp_path / "out/metrics.json").read_text())
    assert dumped == {"train/loss": {"1": None}, "v": {"0": 0.1, "1": 2}}
    assert math.isnan(read_dump(tmp_path / "out/metrics.json")["train/loss"][1])


def test_a_second_line_for_the_last_step_adds_its_validation(tmp_path):
    lines = [{"step": 1, "train/loss": 2}, {"step": 2, "train/loss": 1}, {"step": 2, "validation/reward": 0.5}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    metrics = read_log(tmp_path / "metrics.jsonl")
    assert metrics == {"train/loss": {1: 2, 2: 1}, "validation/reward": {2: 0.5}}
    assert judge("", 0, metrics, 2, [], 1).failure is None


def test_of_tensorboard_launches_that_overlap_the_later_holds(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for launch, steps in [(2, [2, 3]), (1, [1, 2])]:
        with SummaryWriter(tmp_path / f"exp_{9 - launch}") as writer:
            for step in steps:
                writer.add_scalar("train/loss", launch * 10 + step, step, walltime=launch)
    assert read_events(sorted(tmp_path.glob("*/events*"))) == {"train/loss": {1: 11, 2: 22, 3: 23}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a":\n{"1": 1,}}', ":2: not valid JSON"),
        (b'{"a": {"1": "0.5"}}', "a at step 1 is not a number"),
        (b'{"a": [1]}', "does not map steps"),
        (b"[]", "holds no metrics"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{\n"\xe9": {}}', ":2: not UTF-8"),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_metrics_file_is_refused(tmp_path, content, message):
    (tmp_path / "metrics.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_dump(tmp_path / "metrics.json")


@pytest.mark.parametrize(
    ("check", "status"), [('-data["a"]["1"] < 0', 0), ('data["a"]["2"] > 0', 1), ("a > 0", 2)], ids=str
)
def test_check_metrics_says_fail_only_when_it_fails(tmp_path, check, status):
    (tmp_path / "metrics.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": {"1": 1, "2": NaN}\r\n}\r\n\r\n')
    command = [sys.executable, ROOT / "tests/check_metrics.py", tmp_path / "metrics.json", check, "1 < 2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("FAIL")) == (status, bool(status))
    assert "Metric Checks" in result.stdout and "PASS  1 < 2" in result.stdout and "Traceback" not in result.stderr


WHOLE, GOOD, BAD = {"train/loss": {1: 1.0, 2: 1.0}}, Outcome("a", True, "1"), Outcome("b", False, "2")


@pytest.mark.parametrize(
    ("status", "metrics", "checks", "failure", "final"),
    [
        (0, WHOLE, [GOOD], None, True),
        (0, {"train/loss": {1: 1.0}}, [GOOD], "stopped at step 1 of 2", False),
        (0, {}, [], "stopped at step 0 of 2", False),
        (0, WHOLE, [GOOD, BAD], "b failed (2)", True),
        (0, WHOLE, [], "skipped its checks", False),
        (3, WHOLE, [], "exit status 3", False),
        (0, WHOLE | {"train/grad_norm": {2: math.nan}}, [GOOD], "train/grad_norm is NaN or infinite at step 2", True),
    ],
)
def test_only_a_whole_checked_finite_run_passes(tmp_path, status, metrics, checks, failure, final):
    judge("uv run tests/check_metrics.py", status, metrics, 2, checks, 1).write(tmp_path)
    verdict = SuiteVerdict.read(tmp_path)
    assert (failure in verdict.failure if failure else verdict.failure is None) and verdict.final == final
    assert verdict.checks == checks


def test_a_result_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "result.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="has format 2"):
        SuiteVerdict.read(tmp_path)
