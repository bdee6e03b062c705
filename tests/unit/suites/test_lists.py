"""Scripts' settings, lists and budgets."""

import pytest

from nemo_rl.errors import UserError
from nemo_rl.suites.lists import find_checkout, read_suite
from nemo_rl.suites.scripts import read_script

SCRIPT = """\
#!/bin/bash
exit 9
# ===== BEGIN CONFIG =====
NUM_NODES=4
STEPS_PER_RUN=20  # measured
MAX_STEPS=50
NUM_RUNS=$(( (MAX_STEPS + STEPS_PER_RUN - 1) / STEPS_PER_RUN ))
NUM_MINUTES=$((60 + 35))
SEGMENT_SIZE=2
JOB_REAPER_COMMENT='{"idle": "30 # min"}'
# ===== END CONFIG =====
exit 9
"""
STYLES = {
    "plain": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "loose": lambda text: "\n" + text.replace("\n", " \n\n").rstrip(),
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "tests/test_suites").mkdir(parents=True)
    for name in ("a", "b c"):
        (tmp_path / f"tests/test_suites/{name}.sh").write_text(SCRIPT)
    return tmp_path


def suite(root, text):
    (root / "tests/test_suites/own.txt").write_bytes(text.encode())
    return read_suite(root, "own")


@pytest.mark.parametrize("style", STYLES)
def test_a_list_and_its_config_blocks_are_read_and_priced(root, style, monkeypatch):
    monkeypatch.setenv("GPUS_PER_NODE", "2")
    (root / "tests/test_suites/a.sh").write_bytes(STYLES[style](SCRIPT).encode())
    text = "tests/test_suites/a.sh  # why\n# budget: 304 GPU-hours\n# gone.sh\n  tests/test_suites/b c.sh\n"
    own = suite(root, STYLES[style](text))
    first = own.scripts[0]
    assert (first.gpus, first.runs, first.segment_size, first.comment) == (32, 3, 2, '{"idle": "30 # min"}')
    assert [script.name for script in own.scripts] == ["a", "b c"] and own.gpu_hours == own.budget == 2 * 152
    own.require_within_budget()
    assert own.only(["b*"]).gpu_hours == 152


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NUM_NODES=4", "", "does not set NUM_NODES"),
        ("NUM_NODES=4", "NUM_NODES=four", ":4: NUM_NODES is 'four'"),
        ("NUM_NODES=4", "NUM_NODES=0", ":4: NUM_NODES is '0'"),
        ("NUM_NODES=4", "NUM_NODES = 4", ":4: NUM_NODES: command not found"),
        ("NUM_NODES=4", "NUM_NODES=$NO_SUCH_NAME", ":4: NO_SUCH_NAME: unbound"),
        ("NUM_NODES=4", "exit 0", "end early"),
        ("STEPS_PER_RUN=20", "STEPS_PER_RUN=0", ":7: .*division by 0"),
        ("SEGMENT_SIZE=2", "NUM_RUNS=2", "2 runs of 20 steps do not reach MAX_STEPS = 50"),
        ("END CONFIG", "", "has no line `# ===== END CONFIG"),
        ("exit 9", "#" * 200_000, "larger than 256 KiB"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_config_block_is_refused_by_line(tmp_path, old, new, message):
    (tmp_path / "a.sh").write_text(SCRIPT.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_script(tmp_path / "a.sh")


SHORT_FORM = """\
#!/bin/bash
#SBATCH --nodes=4 --gpus-per-node=2 --time=95 --exclusive
exit 9
MAX_STEPS=50
"""


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("old", "new", "gpus", "runs"),
    [("", "", 8, 1), (" --gpus-per-node=2", "", 0, 1), ("exit 9", "STEPS_PER_RUN=20  # measured", 8, 3)],
)
def test_a_script_without_a_config_block_has_the_size_of_its_sbatch_line(tmp_path, style, old, new, gpus, runs):
    (tmp_path / "a.sh").write_bytes(STYLES[style](SHORT_FORM.replace(old, new)).encode())
    script = read_script(tmp_path / "a.sh")
    assert (script.nodes, script.gpus, script.minutes, script.max_steps, script.runs) == (4, gpus, 95, 50, runs)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("--gpus-per-node=2", "--gres=gpu:2", "does not give its size"),
        ("--time=95", "--time=1:35:00", "does not give its size"),
        ("--nodes=4", "--nodes=0", ":2: NUM_NODES is '0'"),
        ("MAX_STEPS=50", "", "does not set MAX_STEPS"),
        ("MAX_STEPS=50", "MAX_STEPS=many", ":4: MAX_STEPS is 'many'"),
    ],
)
def test_a_bad_sbatch_line_or_step_count_is_refused(tmp_path, old, new, message):
    (tmp_path / "a.sh").write_text(SHORT_FORM.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_script(tmp_path / "a.sh")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ntests/test_suite/a.sh", r"(?s)own.txt:2: .* no such script.*Did you mean tests/test_suites/a.sh"),
        ("tests/test_suites/a.sh\n./tests/test_suites/a.sh", ":2: a is already on line 1"),
        ("# budget: 4,139", ":1: not a budget"),
        ("# budget: 1\n# Budget: 2", ":2: not a budget, or a second"),
        ("tests/test_suites/a.sh\n# budget: 151.9", "costs 152.0 GPU-hours, and its budget is 151.9"),
    ],
)
def test_a_bad_list_is_refused_by_line(root, text, message):
    with pytest.raises(UserError, match=message):
        suite(root, text).require_within_budget()


def test_a_name_that_matches_nothing_is_refused(root):
    with pytest.raises(UserError, match="--only z"):
        suite(root, "tests/test_suites/a.sh").only(["a", "z"])
    with pytest.raises(UserError, match="one of: own"):
        read_suite(root, "nightlies")
    assert find_checkout(root / "tests") == root
    with pytest.raises(UserError, match="not in a checkout"):
        find_checkout(root.parent)
