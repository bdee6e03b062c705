"""From `nemo-rl suite` in a scratch checkout, through `nemo-rl dashboard`, to the page in Chromium."""

from contextlib import contextmanager

import pytest

from tests.support.recipes import NEMO_RL
from tests.unit.dashboard.browser import browser, only_this_page  # noqa: F401
from tests.unit.suites.checkouts import CHECK, add_script, call, commit, git, make_checkout

pytestmark = pytest.mark.browser

FAILS = "slope=0.1"


class Project:
    def __init__(self, root, browser):  # noqa: F811
        self.root, self._browser, self.commits = root, browser, {}

    def commit(self, subject, **scripts):
        """Each script's overrides. `None` makes one that ends before common.env can judge it."""
        (self.root / "tests/test_suites/nightly.txt").write_text("")
        for name, overrides in scripts.items():
            path = add_script(self.root, name, overrides or "")
            if overrides is None:
                path.write_text(path.read_text().replace("\nsource ", "\nexit 1\nsource ", 1))
        self.commits[subject] = commit(self.root, subject)

    def run(self, night, *options):
        status, output = call(self.root, *NEMO_RL, "suite", "run", "nightly", "--night", f"2026-03-0{night}", *options)
        assert status in (0, 1) and "Recorded in" in output, output

    @contextmanager
    def page(self, folder="results/history"):
        status, output = call(self.root, *NEMO_RL, "dashboard", folder, "-o", "results/page.html")
        address = (self.root / "results/page.html").as_uri()
        with only_this_page(self._browser, address) as page:
            page.goto(address)
            assert status == 0 and output.startswith(page.locator("h1").text_content()), output
            yield page


@pytest.fixture
def project(tmp_path, browser):  # noqa: F811
    return Project(make_checkout(tmp_path / "checkout"), browser)


def cards(page, section):
    """Each one's title, and the subjects of its first bad and last good commits."""
    return sorted(
        (
            card.locator("h3").text_content().strip(),
            *(own.split()[2 + ("run" in own.split()[1]) * 2] for own in card.locator("dd:has(a)").all_text_contents()),
        )
        for card in page.locator(f"#{section} article").all()
    )


@pytest.mark.nightly
def test_a_crash_and_a_rerun_of_an_older_commit_leave_a_failed_check_as_it_was(project):
    project.commit("start", sums="")
    project.commit("flatten", sums=FAILS)
    project.run(1)
    project.commit("grow", sums="crash=1")
    project.run(2)
    git(project.root, "checkout", "-q", project.commits["start"])
    project.run(2)
    with project.page() as page:
        assert page.locator("h1").text_content() == "1 recipe broke"
        assert cards(page, "new") == [("sums Did not finish", "grow", "flatten")]
        assert cards(page, "still") == [("sums Failed a check in 1 run", "flatten", "start")]
        assert page.locator("#new .error").text_content() == "<b>out of memory</b> & ]]>"
        assert page.locator("#still .reasons").text_content() == f"{CHECK} →\u00a00.4"
        assert page.locator(".grid .older").get_attribute("title").endswith("an older commit")


@pytest.mark.slow
@pytest.mark.nightly
def test_a_week_of_faults(project):
    scripts = dict.fromkeys(["crashes", "slows", "unstarted", "rerun", "edited", "doubled", "missing"], "")
    changes = [
        {},
        {},
        {},
        {"crashes": FAILS, "slows": FAILS},
        {},
        {"edited": "time=20", "doubled": "time=20 seed=2"},
        {"unstarted": None, "edited": "time=20 seed=2"},
        {"crashes": "crash=1", "slows": f"{FAILS} time=20", "unstarted": FAILS, "rerun": FAILS},
    ]
    for night, change in enumerate(changes, 1):
        scripts |= change
        if night == 7:
            del scripts["missing"]
        project.commit(f"c{night}", **scripts)
        project.run(night)
    git(project.root, "checkout", "-q", project.commits["c6"])
    project.run(8, "--only", "rerun")
    git(project.root, "checkout", "-q", project.commits["c5"])
    project.run(8, "--only", "doubled")

    for folder in ("results/history", "results/suites", "results"):
        with project.page(folder) as page:
            assert page.locator("h1").text_content() == "4 recipes broke, 2 recipes still broken, 1 recipe did not run"
            assert cards(page, "new") == [
                ("crashes Did not finish", "c8", "c7"),
                ("rerun Failed a check", "c8", "c7"),
                ("slows Left its band", "c8", "c7"),
                ("unstarted Failed a check", "c8", "c6"),
            ]
            assert cards(page, "still") == [
                ("crashes Failed a check in 4 runs", "c4", "c3"),
                ("doubled Left its band in 3 runs", "c6", "c5"),
                ("edited Left its band in 3 runs", "c6", "c5"),
                ("slows Failed a check in 5 runs", "c4", "c3"),
            ]
            assert cards(page, "ended") == [("unstarted Never started in 1 run; recovered", "c7", "c6")]
            assert page.locator("#absent li").text_content() == "missing last ran on 2026-03-06"
            assert "grpo.seed None → 2" in page.locator("#still article", has_text="doubled").text_content()
            for recipe, subject in [("rerun", "c6"), ("doubled", "c5")]:
                cell = page.locator(f".cell[href='#recipe={recipe}&run=2026-03-08.2']")
                assert project.commits[subject][:10] in cell.get_attribute("title")

    assert call(project.root, *NEMO_RL, "suite", "accept", "doubled", "edited")[0] == 0
    with project.page("results") as page:
        assert page.locator("h1").text_content() == "4 recipes broke, 1 recipe did not run"


@pytest.mark.slow
@pytest.mark.nightly
def test_a_script_is_filed_under_the_commit_that_it_ran_when_the_checkout_moves_during_a_suite(project):
    project.commit("start", first="", second="")
    project.commit("flatten", first="", second=FAILS)
    git(project.root, "checkout", "-q", project.commits["start"])
    with (project.root / "tests/test_suites/llm/first.sh").open("a") as script:
        print(f"git checkout -qf {project.commits['flatten']}", file=script)
    project.run(1)
    with project.page() as page:
        assert cards(page, "new") == [("second Failed a check", "flatten")]
        assert project.commits["start"][:10] in page.locator(".cell.passed[href]").get_attribute("title")
        assert project.commits["flatten"][:10] in page.locator(".cell.failed[href]").get_attribute("title")
