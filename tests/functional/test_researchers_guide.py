"""The commands of docs/experiments.md, as they are written there."""

import json
import os
import re
import shlex
import subprocess
import sys
from functools import partial

import pytest

from tests.support import one_process
from tests.support.recipes import ROOT, read_metrics, series

GUIDE = (ROOT / "docs/experiments.md").read_text()


@pytest.mark.slow
@pytest.mark.nightly
def test_the_guide_leads_from_a_csv_to_a_table_of_base_against_trained(tmp_path):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", GUIDE, re.S):
        (tmp_path / name).write_text(text)
    printed = []
    for program, *arguments in map(shlex.split, re.findall(r"^uv run (.*)$", GUIDE.replace("\\\n", ""), re.M)):
        if program == "python":
            subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
        else:
            printed.append((arguments[0], one_process.run(*arguments, prepare=partial(os.chdir, tmp_path)).stdout))
    assert [name for name, text in printed if "warning" in text] == []

    sweep = next(text for name, text in printed if name == "train")
    assert re.search(r"(?m)^\*\s+0\.0003\s+finished", sweep) and sweep.count(" finished ") == 3
    assert series(read_metrics(tmp_path / "logs/branch"), "train/lr") == [0.00015] * 15
    assert dict(printed)["samples"].count("hard.csv:") == 3
    (comparison,) = tmp_path.glob("logs/letters/eval_001/comparison.json")
    base, trained = sorted(comparison.parent.glob("*/scores.json"), key=lambda path: path.parent.name != "base")
    base, trained = (json.loads(path.read_text()) for path in (base, trained))
    for name in (
        f"dataset/{dataset}/reward/{reward}" for dataset in ("easy", "hard") for reward in ("correct", "one_letter")
    ):
        assert trained[name] > base[name] + 0.1, name
    assert re.search(r"(?s)hard \(40 prompts\).*reward/one_letter.*difference.*\*", dict(printed)["eval"])
    assert (tmp_path / "dashboard.html").exists() and (tmp_path / "results/my-model/config.json").exists()
