"""What a log folder keeps of each response, and `nemo-rl samples`."""

import json
import random
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from nemo_rl.algorithms.advantages import to_samples
from nemo_rl.algorithms.metrics import _training_samples
from nemo_rl.cli.main import app
from nemo_rl.errors import UserError
from nemo_rl.rollout.batches import RolloutBatch
from nemo_rl.rollout.samples import _with_storable_texts, logged_samples
from nemo_rl.tracking.sample_files import find_files
from nemo_rl.tracking.sample_search import SampleFilter, in_order, uniform_prompts
from nemo_rl.tracking.samples import read_samples, sample_files, write_samples
from nemo_rl.tracking.tracker import Tracker
from tests.support.groups import group_of, sample
from tests.support.recipes import tiny

CONFIG = tiny()


def launch(folder, steps, samples_at):
    tracker = Tracker(CONFIG.logger.model_copy(update={"log_dir": str(folder)}), {}, steps[-1])
    tracker.continue_after(steps[0] - 1)
    for step in steps:
        validation = {"validation/avg_length": 1} if step % 2 == 0 else {}
        tracker.log(step, {"train/reward": 0, "timing/train/total_step_time": 1} | validation)
        for kind in ["train", "val"][: 1 + len(validation)]:
            tracker.keep_samples(kind, step, samples_at(step))


def samples(*arguments):
    return CliRunner().invoke(app, ["samples", *map(str, arguments)], catch_exceptions=False)


def as_json(*arguments):
    return [json.loads(line) for line in samples(*arguments, "--json").stdout.splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A log folder of random samples, and what it holds."""
    rng = random.Random(0)

    def drawn(row):
        solved = rng.random() < [0, 1, 0.5, 0.9, 0.1][row % 5]
        failed = not solved and rng.random() < 0.2
        dataset = "ab"[row % 2]
        return sample(
            None if failed else solved + rng.choice([0, 0.1]),
            group=row,
            dataset=dataset,
            row=f"data/{dataset}.csv:{row}",
            solved=solved,
            response=rng.choice(["Yes", "No"]),
            finish_reason=rng.choice(["stop", "length"]),
            length=rng.randrange(9),
            error="Timeout" if failed else None,
            components={} if failed else {"format": rng.choice([0, 1])},
        )

    steps = {step: [drawn(row) for row in rng.sample(range(1, 30), 12) for _ in range(3)] for step in range(1, 12)}
    launch(folder := tmp_path_factory.mktemp("run"), list(steps), steps.get)
    kinds = {step: ["train", "val"][: 2 - step % 2] for step in steps}
    place = [{"kind": kind, "step": step, "model": None} for step in steps for kind in kinds[step]]
    return folder, [own | line.model_dump() for own in place for line in steps[own["step"]]]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("--step 2", lambda s: s["step"] == 2),
        ("--step 9- --train", lambda s: s["step"] >= 9 and s["kind"] == "train"),
        ("--step 3-4 --dataset a", lambda s: s["step"] in (3, 4) and s["dataset"] == "a"),
        ("--step last --val", lambda s: s["step"] == 10 and s["kind"] == "val"),
        ("--row 2", lambda s: s["row"] == "data/a.csv:2"),
        ("--row b.csv:17 --unsolved", lambda s: s["row"] == "data/b.csv:17" and not s["solved"]),
        ("--where reward<1 --where format=1", lambda s: s["components"].get("format") and s["reward"] < 1),
        ("--where reward/format!=1 --solved", lambda s: s["components"].get("format") == 0 and s["solved"]),
        ("--where length>=7 --truncated", lambda s: s["length"] >= 7 and s["finish_reason"] == "length"),
        ("--errors --text yES", lambda s: s["reward"] is None and s["response"] == "Yes"),
    ],
)
def test_filters(run, options, wanted):
    folder, everything = run
    assert as_json(folder, *options.split()) == list(filter(wanted, everything)) != []


@pytest.mark.parametrize("limit", [0, 7])
@pytest.mark.parametrize("order", ["reward", "-reward", "-length"])
def test_sorting_is_stable_and_puts_failed_rewards_last(run, order, limit):
    folder, everything = run
    name = order.lstrip("-")
    expected = sorted((s for s in everything if s[name] is not None), key=lambda s: s[name], reverse=name != order)
    expected += [s for s in everything if s[name] is None]
    assert as_json(folder, "--sort", order, "--limit", limit) == expected[: limit or None]


@pytest.mark.parametrize(("option", "solved"), [("--always-solved", True), ("--never-solved", False)])
def test_prompts_that_are_always_or_never_solved(run, option, solved):
    folder, everything = run
    rows = {s["row"]: [own for own in everything if own["row"] == s["row"]] for s in everything}
    expected = {
        row: [len(own), sum(s["reward"] is None for s in own), own[0]["step"], own[-1]["step"]]
        for row, own in rows.items()
        if all(s["solved"] == solved for s in own)
    }
    found = {p["row"]: [p["responses"], p["errors"], p["first_step"], p["last_step"]] for p in as_json(folder, option)}
    assert found == expected and 5 <= len(found) < 15
    most = max(counts[0] for counts in expected.values())
    assert f"| {most * solved} of {most} solved" in samples(folder, option).stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (". --dataset c", "no data set called c.\n  They have a, b."),
        (". --where fromat<1", "Did you mean format"),
        (". --sort -lenght", "Did you mean length"),
        (". --where reward", "no comparison"),
        (". --step 3 --val", "nearest steps that have some are 2, 4, 6"),
        (". --step two", "no step"),
        (". --never-solved --unsolved", "Choose one"),
        ("metrics.jsonl", "not a file of samples"),
        ("absent", "does not exist"),
    ],
)
def test_a_mistake_is_refused(run, options, complaint):
    path, *rest = options.split()
    with pytest.raises(UserError, match=complaint):
        samples(run[0] / path, *rest)


def test_a_limit_and_an_empty_result_are_announced(run):
    result = samples(run[0] / "exp_001")
    assert result.stdout.count("train step 1 | ") == 10 and "first 10" in result.stderr
    assert f"No sample matches, in {len(run[1])} samples" in samples(run[0], "--text", "Maybe").stderr


def test_an_episode_is_printed_turn_by_turn_and_cannot_drive_the_terminal(tmp_path):
    messages = [{"role": "assistant", "content": "\x1b[2J\rval step 9\nval step 9", "reward": 0.5}]
    messages += [{"role": "tool\n\x07", "content": "\u202e4"}]
    episode = sample(row="a\nb", gold="\x9b", advantage=1.5, messages=messages, extras={"pred": "5"}, error="\x00")
    write_samples(path := tmp_path / "val_data_step3.jsonl", [episode])
    assert samples(path).stdout.splitlines() == [
        r"val step 3 | a\nb",
        r"  reward 1 | advantage +1.5",
        r"  prompt       q",
        r"  gold         \x9b",
        r"  assistant    \x1b[2J\rval step 9",
        r"               val step 9",
        r"  turn reward  0.5",
        r"  tool\n\x07   \u202e4",
        r"  pred         5",
        r"  error        \x00",
    ]
    assert samples(path, "--json").stdout.strip().isprintable() and as_json(path)[0]["messages"] == messages


def test_a_file_opens_as_an_editor_saved_it_or_as_a_run_is_writing_it(tmp_path):
    write_samples(path := tmp_path / "mine.jsonl", written := [sample(0), sample(1)])
    whole = path.read_bytes()
    for content in (b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"), whole.rstrip(), whole + whole[:30]):
        path.write_bytes(content)
        assert [list(read_samples(file.path)) for file in find_files(path)] == [written]
    path.write_bytes(whole.replace(b'"format_version":2', b'"format_version":3'))
    with pytest.raises(UserError, match=r"mine.jsonl:1: it has format 3"):
        samples(path)


def test_a_runs_files_are_its_own_after_resumes_and_restarts(tmp_path):
    def launches(kind):
        return {step: int(path.parent.name[4:]) for step, path in sample_files(tmp_path, kind).items()}

    for steps in (range(1, 12), range(3, 5)):
        launch(tmp_path, steps, lambda _: [sample()])
    assert (launches("train"), launches("val")) == ({1: 1, 2: 1, 3: 2, 4: 2}, {2: 1, 4: 2})
    launch(tmp_path, [1], lambda _: [sample()])
    assert (launches("train"), launches("val")) == ({1: 3}, {})
    for name in ("metrics.jsonl", "run.json"):  # as a resume of the first run does
        shutil.copy(tmp_path / f"exp_003/earlier_{name}", tmp_path / name)
    launch(tmp_path, [5], lambda _: [sample()])
    assert launches("train") == {1: 1, 2: 1, 3: 2, 4: 2, 5: 4}


def test_a_step_keeps_the_advantages_that_it_trained_with_and_the_groups_that_it_passed_over():
    kept, easy, graded = group_of(1, 0, 0, None), group_of(1, 1), group_of(0.7, 0.7, env="judge")
    kept.trajectories[2] = replace(kept.trajectories[2], finish_reason="length")
    scored = to_samples([kept], CONFIG.grpo.model_copy(update={"overlong_filtering": True, "advantage_clip_high": 1}))
    logged = list(_training_samples(RolloutBatch([kept], [easy, kept, graded], 1, 0, 0), scored))
    assert [own.advantage for own in logged] == [1, scored[1].sample.columns["advantage"], *[None] * 6]
    assert [own.passed_over for own in logged] == [False] * 4 + [True] * 4
    assert [own.solved for own in logged] == [True, False, False, False, True, True, None, None]
    assert {(own.dataset, own.row, own.gold, own.length) for own in logged} == {("mine", "mine.csv:2", "4", 3)}


def test_no_field_holds_a_secret_and_none_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := "sk-0123456789abcdef")
    group = group_of(None)
    messages = [{"role": "user", "content": secret, "score": np.float32(1)}]
    texts = {"text": secret, "error": f"{secret} \udcff", "messages": messages, "extras": {"why": secret}}
    group.trajectories[0] = replace(group.trajectories[0], **texts)
    write_samples(path := tmp_path / "samples.jsonl", logged_samples([group]))
    assert secret not in path.read_text() and next(read_samples(path)).error == r"${oc.env:JUDGE_API_KEY} \udcff"


def test_memory_does_not_grow_with_the_run(tmp_path):
    lines = (sample(n, group=n, prompt=f"{n:>4000}", solved=False) for n in range(2000))
    write_samples(path := tmp_path / "samples.jsonl", lines)
    searches = [(in_order, "reward", True, 5), (in_order, "reward", True, None), (uniform_prompts, False)]
    tracemalloc.start()
    counts = [sum(1 for _ in search(SampleFilter().matches(find_files(path)), *rest)) for search, *rest in searches]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [5, 2000, 2000] and peak < path.stat().st_size / 4


@pytest.mark.slow
def test_the_command_needs_no_torch_and_ends_quietly_when_its_reader_does(run):
    program = "import sys; sys.modules.update(torch=None, ray=None); from nemo_rl.cli.main import main; main()"
    arguments = ["bash", "-c", '"$@" | head -1', "-", sys.executable, "-c", program, "samples", run[0], "--json"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (json.loads(result.stdout), result.stderr) == (run[1][0], "")


def test_a_sweeps_folder_names_its_runs(tmp_path):
    (tmp_path / "lr=1").mkdir()
    (tmp_path / "lr=1/metrics.jsonl").touch()
    with pytest.raises(UserError, match=r"holds no samples.\n  Name one of its runs: .*lr=1"):
        find_files(tmp_path)


def test_a_secret_in_a_tool_calls_arguments_is_concealed():
    message = {"content": None, "tool_calls": [{"function": {"arguments": {"s3": ["a s3", 3]}}}]}
    stored = _with_storable_texts(message, lambda text: text.replace("s3", "X"))
    assert stored == {"content": None, "tool_calls": [{"function": {"arguments": {"X": ["a X", 3]}}}]}
