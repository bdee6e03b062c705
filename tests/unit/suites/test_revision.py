from nemo_rl.suites.dashboard.overview import overview
from nemo_rl.suites.dashboard.recipes import judge_recipes
from nemo_rl.suites.dashboard.sources import Summary
from nemo_rl.suites.revision import Revision
from tests.unit.dashboard.nights import checked, run
from tests.unit.suites.checkouts import commit, git


class Nights:
    def __init__(self, root):
        self._root, self._runs = root, []

    def run(self, passes):
        """The subjects of the first bad commits, once the checkout has run as it is."""
        revision = Revision.of(self._root)
        own = run(len(self._runs), commit=revision.commit, subject=revision.subject, **checked(c=passes))
        self._runs.append(Summary(own, {}, None, revision.ancestry))
        news = overview(judge_recipes({"a": self._runs}))["news"]
        return [item["first_bad"]["subject"] for item in news if item["kind"] != "ended"]


def test_a_bisection_narrows_a_fault_and_only_a_commit_that_follows_or_replaces_it_clears_it(tmp_path, monkeypatch):
    nights, commits = Nights(tmp_path), {}
    for subject, day in [("start", 5), ("harmless", 5), ("culprit", 1), ("tip", 5)]:  # one clock was wrong
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"2026-01-0{day}T12:00:00Z")
        commits[subject] = commit(tmp_path, subject)
    main = git(tmp_path, "branch", "--show-current")
    assert nights.run(False) == ["tip"]
    for subject, passes, first_bad in [("harmless", True, "tip"), ("culprit", False, "culprit")]:
        git(tmp_path, "checkout", "-q", commits[subject])
        assert nights.run(passes) == [first_bad]

    monkeypatch.setenv("GIT_COMMITTER_DATE", "2026-01-06T12:00:00Z")
    git(tmp_path, "checkout", "-q", "-b", "side", commits["start"])
    commit(tmp_path, "newer, on another branch")
    assert nights.run(True) == ["culprit"]
    git(tmp_path, "checkout", "-q", main)
    git(tmp_path, "commit", "-q", "--allow-empty", "--amend", "-m", "tip, mended")
    assert nights.run(True) == []


def test_in_a_shallow_clone_a_newer_commit_clears_a_fault(tmp_path, monkeypatch):
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2026-01-01T12:00:00Z")
    commit(origin, "start")
    commit(origin, "broken")
    git(tmp_path, "clone", "-q", "--depth=1", origin.as_uri(), clone)
    nights = Nights(clone)
    assert nights.run(False) == ["broken"]
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2026-01-02T12:00:00Z")
    commit(origin, "mended")
    git(clone, "fetch", "-q", "--depth=1")
    git(clone, "checkout", "-q", "FETCH_HEAD")
    assert nights.run(True) == []
