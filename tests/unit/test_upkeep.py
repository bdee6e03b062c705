"""Recipes, scripts, lists and pins stay in step with each other."""

import json
import random
import re
import subprocess
import sys

import pytest
import yaml
from omegaconf import OmegaConf

from nemo_rl.config import load_config
from nemo_rl.errors import UserError
from nemo_rl.suites.expressions import evaluate
from nemo_rl.suites.lists import list_files, read_suite
from nemo_rl.suites.scripts import read_script
from tests.support.recipes import ROOT
from tests.unit.suites.checkouts import commit, git
from tools.bump_pin import bump, disagreements
from tools.minimise_recipe import minimised, repeats

RECIPES, SCRIPTS = ROOT / "examples/configs/recipes", ROOT / "tests/test_suites"
each_script = pytest.mark.parametrize("path", sorted(SCRIPTS.glob("llm/*.sh")), ids=lambda path: path.stem)


def test_each_recipe_has_one_script_and_each_script_is_on_one_list():
    recipes = sorted(SCRIPTS / path.relative_to(RECIPES).with_suffix(".sh") for path in RECIPES.rglob("*.yaml"))
    listed = sorted(script.path for name in list_files(ROOT) for script in read_suite(ROOT, name).scripts)
    assert recipes == listed == sorted(SCRIPTS.glob("llm/*.sh"))
    assert list(list_files(ROOT)) == ["manual", "nightly", "performance", "release"]


def test_the_nightly_list_has_a_budget_and_keeps_it_without_the_flagship():
    nightly = read_suite(ROOT, "nightly")
    assert 0 < nightly.gpu_hours <= nightly.budget
    assert max(script.nodes for script in nightly.scripts) < 64


@each_script
def test_a_name_its_recipe_and_its_sbatch_line_agree(path):
    script, config = read_script(path), load_config(path.stem)
    name = re.fullmatch(r"[a-z]+-.+-(\d+)n(\d+)g-megatron(-[\w-]+)?(\.v\d+)?", path.stem)
    shape = config.cluster.num_nodes, config.cluster.gpus_per_node
    assert (int(name[1]), int(name[2])) == shape == (script.nodes, script.gpus_per_node)
    assert f" --time={script.minutes} --exclusive\n" in path.read_text()
    assert config.logger.log_dir == f"logs/{path.stem}"
    assert script.runs == 1 or config.checkpointing.enabled


@each_script
def test_a_script_is_valid_bash_and_its_checks_fail_a_run_that_learns_nothing(path):
    assert subprocess.run(["bash", "-n", path]).returncode == 0 and path.stat().st_mode & 0o100
    checks, config = re.findall(r"^ +'(.+)'", path.read_text(), re.MULTILINE), load_config(path.stem)
    steps, loop = range(1, read_script(path).max_steps + 1), config.loop
    validated = [step for step in steps if loop.val_period and step % loop.val_period == 0]
    validated += [0] * loop.val_at_start + [steps[-1]] * loop.val_at_end
    logged = json.loads((ROOT / "tests/unit/suites/metric_names.json").read_text())  # from a real run
    metrics = {name: dict.fromkeys(validated if "validation/" in name else steps, 0.5) for name in logged}
    assert len(checks) >= 2
    for check in checks:
        assert re.fullmatch(r"[-\d., ]+", evaluate(check, metrics).detail), check

    # A flat reward fails, unless the script is too short for a trend. Then it fails a run without gradients.
    if len(steps) <= 5 or "-mini-" in path.stem:  # the mini model's reward is synthetic
        metrics["train/grad_norm"] = dict.fromkeys(steps, 0)
        signs = "grad_norm"
    else:
        signs = "reward|accuracy|teacher_kl|val_loss"
        metrics |= {name: dict.fromkeys(metrics[name], 0.2) for name in metrics if re.search(signs, name)}
    assert not all(evaluate(check, metrics).passed for check in checks if re.search(signs, check))


@pytest.mark.parametrize("path", sorted(RECIPES.parent.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_repeats_no_value_of_its_parent(path):
    assert [name for name, _, _ in repeats(path)] == [], f"Run: uv run tools/minimise_recipe.py {path}"


PARENT = "a: {x: 1, y: 1e-6, z: [1, 2], t: true}\nb: {p: 1, q: 2}\nc: {r: 1, s: 2}\nd: {u: 1, v: 2}\n"
CHILD = """\
# Why this recipe exists.
defaults: [parent.yaml]  # the base

a:
  # About x.
  x: 1  # as before
  y: 0.000001
  z:
    - 1  # first
    - 2
  t: 1
b:
  p: 1
c:
  _override_: true
  r: 1
d: {u: 1, v: "# 3"}
"""
MINIMAL = """\
# Why this recipe exists.
defaults: [parent.yaml]  # the base

a:
  # About x.
  # as before
    # first
  t: 1
c:
  _override_: true
  r: 1
d: {v: "# 3"}
"""


def family(folder, child, parent=PARENT):
    (folder / "parent.yaml").write_text(parent)
    (folder / "child.yaml").write_bytes(child.encode())
    return folder / "child.yaml"


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")], ids=["plain", "windows"])
def test_minimising_removes_only_repeats_and_keeps_every_comment(tmp_path, start, end):
    assert minimised(family(tmp_path, start + CHILD.replace("\n", end))) == start + MINIMAL.replace("\n", end)


@pytest.mark.parametrize("seed", range(20))
def test_a_minimised_recipe_merges_to_the_same_values_and_has_none_to_spare(tmp_path, seed):
    rng = random.Random(seed)

    def tree(depth):
        if not depth:
            return rng.choice([1, 2, None, "a: b", "two\nlines", [1], [{"k": 1}]])
        return {name: tree(depth - 1) for name in rng.sample("abc", rng.randint(1, 3))}

    def leaves(values, key=()):
        return (
            [leaf for name, child in values.items() for leaf in leaves(child, (*key, name))]
            if len(key) < 3
            else [(key, values)]
        )

    parent, child = tree(3), tree(3)
    text = yaml.safe_dump({"defaults": "parent.yaml", **child}, default_flow_style=rng.choice([False, None, True]))
    minimal = yaml.safe_load(minimised(family(tmp_path, text, yaml.safe_dump(parent))))
    del minimal["defaults"]
    assert OmegaConf.merge(parent, minimal) == OmegaConf.merge(parent, child)
    assert not [leaf for leaf in leaves(minimal) if leaf in leaves(parent)]


def test_a_repeat_that_an_alias_needs_is_left_to_the_user(tmp_path):
    with pytest.raises(UserError, match="Remove b by hand"):
        minimised(family(tmp_path, "defaults: parent.yaml\nb: &shared {p: 1}\ne: *shared\n"))


def test_the_minimiser_checks_without_writing_and_then_writes(tmp_path):
    path = family(tmp_path, CHILD)
    command = [sys.executable, ROOT / "tools/minimise_recipe.py", path]
    checked = subprocess.run([*command, "--check"], capture_output=True, text=True)
    assert checked.returncode == 1 and f"{path}:7: a.y repeats" in checked.stdout and path.read_text() == CHILD
    assert subprocess.run(command).returncode == 0 and path.read_text() == MINIMAL


def test_the_submodule_pins_agree_with_uv_lock():
    assert list(disagreements(ROOT)) == []


def lock(root, version):
    (root / "uv.lock").write_text(f'[[package]]\nname = "lib"\nversion = "{version}"\n')


@pytest.fixture
def pinned(tmp_path):
    """A project at v2 of a library whose v3 follows v2, and whose v4 branched off before it."""
    upstream, root = tmp_path / "upstream", tmp_path / "project"
    for version in ("v1", "v2", "v3", "v4"):
        if version == "v4":
            git(upstream, "checkout", "-qb", "other", "v1")
        commit(upstream, version)
        git(upstream, "tag", "-am", version, version)
    commit(root, "Start")
    git(root, "-c", "protocol.file.allow=always", "submodule", "add", "-q", upstream.as_uri(), "lib")
    git(root / "lib", "checkout", "-q", "v2")
    pin = {"package": "lib", "tag_prefix": "v", "version": "2", "commit": git(upstream, "rev-parse", "v2^{commit}")}
    (root / "tools").mkdir()
    (root / "tools/pins.json").write_text(json.dumps({"format_version": 1, "submodules": {"lib": pin}}))
    lock(root, 2)
    commit(root, "Pin")
    return root


def test_a_pin_moves_forward_and_then_disagrees_until_the_lock_follows(pinned):
    result = subprocess.run([sys.executable, ROOT / "tools/bump_pin.py", "lib/", "v3"], cwd=pinned, capture_output=True)
    assert result.returncode == 0 and b"uv add lib==3" in result.stdout
    git(pinned, "submodule", "update", "--checkout", "lib")
    assert git(pinned / "lib", "describe") == "v3"
    assert list(disagreements(pinned)) == ["lib is version 3, and uv.lock has lib 2."]
    lock(pinned, 3)
    assert list(disagreements(pinned)) == []


def test_a_pin_does_not_move_back_sideways_or_to_what_is_no_release(pinned):
    for tag, cause in {"v1": "fast-forward", "v4": "fast-forward", "v5": "no such tag", "other": "release's"}.items():
        with pytest.raises(UserError, match=cause):
            bump(pinned, "lib", tag)
    assert git(pinned, "status", "--porcelain") == ""


def test_a_submodule_that_was_moved_by_hand_or_dropped_from_the_lock_disagrees(pinned):
    git(pinned / "lib", "checkout", "-q", "v3")
    (pinned / "uv.lock").write_text("package = []")
    commit(pinned, "By hand")
    moved, dropped = disagreements(pinned)
    assert git(pinned / "lib", "rev-parse", "HEAD") in moved and "nowhere" in dropped
