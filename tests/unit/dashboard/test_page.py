from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from nemo_rl.suites.dashboard.page import write_page
from nemo_rl.suites.dashboard.sources import read_recipes
from nemo_rl.tracking import history
from nemo_rl.tracking.history import Check
from tests.unit.dashboard.browser import browser, only_this_page  # noqa: F401
from tests.unit.dashboard.nights import record, run

pytestmark = pytest.mark.browser

MARKUP = "</script><script>window.hit=1</script><!-- <img src=x onerror='window.hit=1'> &amp; $script #&= \u2028é"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    check = Check(expression=MARKUP, value=MARKUP, passed=False)
    for night in range(40):
        record(
            folder, night, "slower", generation=6 if night < 38 else 12, config_hash=str(night // 38), seed=night // 38
        )
        record(
            folder, night, "steady", config_hash=str(night // 39), seed=night // 39, reward=None if night == 5 else 1
        )
    for night in range(36, 39):
        record(folder, night, MARKUP)
    record(folder, 39, MARKUP, reward=0.1, text=MARKUP, status="failed", error=MARKUP, checks=[check], subject=MARKUP)
    stillborn = run(39, "stillborn", status="unfinished", error="No node came up.")
    history.write(folder, history.entry_of(stillborn, folder / "no logs"))
    write_page(read_recipes([folder], None), folder / "page.html")
    return (folder / "page.html").as_uri()


@pytest.fixture
def page(browser, address):  # noqa: F811
    with only_this_page(browser, address) as page:
        yield page
        assert not page.evaluate("window.hit") and not page.locator("main :is(script, img)").count()


def visit(page, address, **view):
    page.goto(f"{address}#{urlencode(view)}")
    page.wait_for_selector("footer")
    page.locator("main").evaluate(
        """main => new Promise(function look(done) {
            if (main.dataset.view === location.hash) requestAnimationFrame(() => setTimeout(done));
            else setTimeout(look, 9, done);
        })"""
    )


def test_what_broke_comes_first_with_its_first_bad_commit_and_leads_to_the_cause(page, address):
    visit(page, address)
    expect(page.locator("h1")).to_have_text("2 recipes broke, 1 recipe still broken")
    assert page.locator("section").evaluate_all("all => all.map(own => own.id)") == ["new", "still", "nights"]
    expect(page.locator("#new")).to_contain_text("No node came up.")
    card = page.locator("#still article")
    expect(card).to_contain_text("Step time is 16 s; usually 10 s")
    expect(card.locator("dd")).to_have_text(
        ["2026-02-08 0038cccccc", "2026-02-07 0037cccccc", "git log 0037cccccc..0038cccccc", "grpo.seed 0 → 1"]
    )
    card.scroll_into_view_if_needed()
    expect(card.locator(".preview p")).to_have_text(["Step time by step", "Reward by step"])
    card.get_by_role("link", name="slower").click()
    expect(page.locator(".key > span")).to_have_text(["Last good: 2026-02-07", "First bad: 2026-02-08"])
    expect(page.locator(".differences td")).to_have_text(["grpo.seed", "0", "1"])
    expect(page.locator(".overlay h3").first).to_have_text("timing/train/generation")
    page.get_by_role("link", name="First bad").click()
    expect(page.locator("#phases tr:has(.worse) td")).to_have_text(["Generation", "12.0", "6.0 to 6.0", "+6.0"])
    for signal in ("reward", "accuracy", "error", "time", "memory"):
        expect(page.locator(f"#{signal} path.band[d^=M]")).to_have_count(2)
    curve, band = (page.locator(f"#time path.{kind}").first.bounding_box() for kind in ("curve", "band"))
    assert curve["y"] + 30 < band["y"]
    page.go_back()
    page.go_back()
    expect(page.locator("#still")).to_be_visible()


def test_markup_in_names_errors_and_responses_shows_as_text(page, address):
    visit(page, address)
    page.locator("#new dd a").first.click()
    page.wait_for_selector("#samples")
    shown = ("h1", ".error", ".checks code", ".checks td:last-child", ".response pre")
    assert [page.locator(selector).first.text_content() for selector in shown] == [MARKUP] * len(shown)
    page.get_by_role("link", name="Step 1").click()
    expect(page.locator(".prompt")).to_contain_text("Step 1?")
    page.reload()
    assert page.locator(".prompt").text_content() == f"Step 1? {MARKUP}"


def test_the_keyboard_reaches_a_run_its_neighbours_and_a_charts_values(page, address):
    visit(page, address)
    page.keyboard.press("/")
    page.keyboard.type("er")
    expect(page.locator(".grid tbody tr")).to_have_count(2)
    for key in ("Tab", "Tab", "ArrowDown", "ArrowLeft", "Enter"):  # past the pager, into the grid
        page.keyboard.press(key)
    expect(page.locator(".night")).to_have_text("2026-02-08 Left its band")
    page.keyboard.press("[")
    expect(page.locator(".night")).to_have_text("2026-02-07 Passed")
    page.wait_for_selector("#reward svg")
    page.locator("#reward .chart").first.focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#reward .tip").first).to_have_text("Step 3: 0.5Earlier: 0.5 to 0.5")
    page.keyboard.press("Escape")
    expect(page.locator(".grid tbody tr")).to_have_count(2)
    page.keyboard.press("[")
    expect(page.locator(".grid a.cell[href$='run=2026-01-01']")).to_have_count(1)


def test_a_narrow_window_shows_the_newest_nights_and_what_the_filter_found(page, address):
    page.set_viewport_size({"width": 420, "height": 600})
    visit(page, address)
    newest = page.locator(".grid a.cell[href='#recipe=steady&run=2026-02-09']")
    for key in ("/", "s", "t", "e", "Escape", "Escape"):
        page.keyboard.press(key)
    assert page.locator("#filter").input_value() == "ste" and in_sight(newest)
    newest.click()
    assert in_sight(page.locator(".strip [aria-current]"))
    page.get_by_role("link", name="All recipes").click()
    assert in_sight(newest) and page.locator(".grid tbody tr").count() == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 420


def in_sight(locator):
    return locator.evaluate(
        """own => {
            const box = own.getBoundingClientRect();
            return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) === own;
        }"""
    )


def test_a_run_on_stored_responses_has_no_card_for_sampled_ones(browser, tmp_path):  # noqa: F811
    record(tmp_path, 0, "pairs", algorithm="dpo")
    write_page(read_recipes([tmp_path], None), tmp_path / "page.html")
    with only_this_page(browser, address := (tmp_path / "page.html").as_uri()) as page:
        visit(page, address, recipe="pairs")
        expect(page.locator("#verdict")).to_be_visible()
        expect(page.locator("#samples")).to_have_count(0)
        expect(page.locator("main")).not_to_contain_text("false")


def test_odd_runs_and_wrong_links_say_what_they_are(page, address):
    for view, selector, text in [
        ({"recipe": "steady"}, "#changes tbody", "grpo.seed01"),
        ({"recipe": "steady", "run": "2026-01-06"}, "#verdict", "Reward is not finite"),
        ({"recipe": "steady", "run": "2026-01-01"}, "#samples", "--until 2026-01-01"),
        ({"recipe": "slower"}, "#verdict .commit-range", "grpo.seed 0 → 1"),
        ({"recipe": "slower"}, ".responses", "Best Reward 1 4Worst Reward 0 4"),
        ({"recipe": "slower", "step": "train-1"}, ".responses", "Tied Reward 1 4Tied Reward 1 4"),
        ({"recipe": "slower", "run": "2026-02-07"}, ".notice.open", "Still open from 2026-02-08: Step time"),
        ({"recipe": "stillborn"}, "#samples", "left no responses"),
        ({"recipe": "steady", "run": "1999-01-01"}, "h1", "has no run on 1999-01-01"),
        ({"recipe": "gone"}, "h1", "has no recipe gone"),
        ({"compare": "steady@1999-01-01"}, "#notices", "has no run steady@1999-01-01"),
        ({"compare": f"{MARKUP}@2026-02-09"}, "#runs", "Failed a check"),
        ({"compare": "stillborn@2026-02-09"}, "#charts", "No step has been logged"),
    ]:
        visit(page, address, **view)
        expect(page.locator(selector)).to_contain_text(text)
