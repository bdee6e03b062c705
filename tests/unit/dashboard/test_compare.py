import math
import re

import pytest
from playwright.sync_api import expect

from nemo_rl.suites.dashboard.watch import Watcher
from tests.support.recipes import ROOT
from tests.unit.dashboard.browser import browser, only_this_page  # noqa: F401
from tests.unit.dashboard.folders import log, log_steps, start_run
from tests.unit.dashboard.nights import dashboard, record

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror='window.hit=1'> &amp; $script #&=@ é"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    slow = start_run(root / "sweep/lr=1e-05", 0, {"lr": 1e-5, "seed": 1}, checkpoint="/saved/slow/step_20")
    log_steps(slow, range(21), 0.01, "slow")
    log_steps(start_run(root / "sweep/lr=0.001", 1, {"lr": 1e-3, "seed": 1}), range(16), 0.04, "fast")
    branched = {"resume_from": "slow", "branched_from": {"checkpoint": "/saved/slow/step_10", "step": 10}}
    log_steps(start_run(root / "branch", 2, {"checkpointing": branched}), range(11, 21), 0.02)
    log_steps(start_run(root / MARKUP, 3, {"lr": f"</script>{MARKUP}", MARKUP: 1}), [5], 0.1, MARKUP)
    log(root / MARKUP, 6, {f"train/reward/{MARKUP}": 1, "train/reward": math.nan})
    log(start_run(root / "offline", 4, {}), 1, {"train/loss": 2.5, "validation/val_loss": 2.25})
    return root


@pytest.fixture
def page(browser, tmp_path):  # noqa: F811
    with only_this_page(browser, (tmp_path / "page.html").as_uri()) as page:
        yield page
        assert not page.evaluate("window.hit") and not page.locator("body :is(main script, img)").count()


def show(page, tmp_path, *folders, view=""):
    dashboard(tmp_path / "page.html", *folders)
    page.goto((tmp_path / "page.html").as_uri() + view)
    page.wait_for_selector("footer")


def chart(page, metric):
    return page.locator(f"[id='metric-{metric}']")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        page.wait_for_selector("footer")
        page.locator("main").evaluate(
            """main => new Promise(function look(done) {
                if (main.dataset.view === location.hash) done();
                else setTimeout(look, 5, done);
            })"""
        )


def tab_to(page, selector):
    for _ in range(40):
        press(page, "Tab")
        if page.locator(selector).and_(page.locator(":focus")).count():
            return
    raise AssertionError(f"Tab does not reach {selector}.")


@pytest.mark.parametrize("width", [1400, 390])
def test_two_runs_are_compared_by_keyboard_alone_and_the_link_restores_the_view(page, tmp_path, logs, width):
    def view_is_whole():
        expect(page.locator(".key > span")).to_have_text(["lr=0.001", "lr=1e-05"])
        expect(page.locator(".differences td")).to_have_text(["lr", "0.001", "1e-05"])
        expect(page.locator(".overlay h3")).to_have_text(["validation/accuracy", "validation/dataset/sums/accuracy"])
        expect(page.locator(".prompt")).to_have_text("Question 10")
        expect(page.locator(".source")).to_have_text("words · gold: gold 10")
        expect(page.locator(".answer pre")).to_have_text(["fast 10 at 10"] * 2 + ["slow 10 at 10"] * 2)
        assert page.evaluate("document.documentElement.scrollWidth") == width

    page.set_viewport_size({"width": width, "height": 800})
    record(tmp_path / "history", 0)
    show(page, tmp_path, logs / "sweep", tmp_path / "history")
    press(page, "c", "c", "l", "r", "Tab", "Space", "Tab", "Space", "/", *"accu")
    tab_to(page, ".chart")
    press(page, "Home", "ArrowRight")
    expect(page.locator(".reading .tip")).to_have_text("Step 5lr=0.0010.2lr=1e-050.05")
    shapes = page.locator(".key .marker").evaluate_all("all => all.map(own => own.getAttribute('d'))")
    drawn = chart(page, "validation/accuracy").locator(".series .marker:last-child")
    assert drawn.evaluate_all("all => all.map(own => own.getAttribute('d'))") == shapes and len(set(shapes)) == 2
    tab_to(page, "[name=prompt]")
    expect(page.locator(".answer > p")).to_contain_text(["Validation 15, its last before", "Validation 20"])
    press(page, "ArrowDown", "[", "[")
    view_is_whole()
    page.reload()
    view_is_whole()
    press(page, "]")
    expect(page.locator(".answer pre").first).to_have_text("fast 10 at 15")
    page.go_back()
    view_is_whole()


def test_log_folders_open_as_a_comparison_with_branches_losses_nans_and_markup_as_text(page, tmp_path, logs):
    show(page, tmp_path, logs)
    expect(page.locator(".key > span")).to_have_text(["lr=1e-05", "lr=0.001", "branch", MARKUP, "offline"])
    expect(page.locator(".branch")).to_have_text("↳ Branch of lr=1e-05 at step 10")
    expect(page.locator("#runs .badge")).to_have_text(["Finished"] * 3 + ["NaN or infinite", "Finished"])
    expect(page.locator("#group-results h3")).to_contain_text(["train/reward", "train/loss", "validation/val_loss"])
    expect(chart(page, "validation/pass@4").locator(".interval")).to_have_count(3)  # one run has a single point
    expect(chart(page, "validation/pass@4_low")).to_have_count(0)
    expect(chart(page, "train/reward").locator(".nan")).to_have_count(1)
    parent, fork = (
        chart(page, "train/reward").locator(own).get_attribute("d") for own in (".series.look-0 .trace", ".fork")
    )
    assert re.split("[ML]", fork)[1] == re.split("[ML]", parent)[1 + 10]
    page.get_by_role("button", name="5", exact=True).click()
    expect(page.locator(".answer.look-2")).to_contain_text("It branched at step 10.")
    for selector in (".differences td", "#group-rewards h3", ".answer pre", "#chooser label"):
        assert any(MARKUP in text for text in page.locator(selector).all_text_contents())
    page.get_by_role("button", name="Remove lr=1e-05").click()
    page.reload()
    expect(page.locator(".key > span")).to_have_text(["lr=0.001", "branch", MARKUP, "offline"])
    expect(page.locator(".branch")).to_have_text("↳ Branch of /saved/slow/step_10 at step 10")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator(".night .badge")).to_have_text("NaN or infinite")
    page.go_back()
    page.get_by_role("link", name="offline").click()
    expect(page.locator(".signal h3")).to_have_text(["Validation loss2.25", "Loss"])


def test_a_log_folder_and_a_history_of_format_1_are_compared(page, tmp_path):
    fixtures = ROOT / "tests/fixtures"
    view = "#compare=log_dir&compare=sums@2026-03-01&smooth=0.9"
    show(page, tmp_path, fixtures / "run_format_1/log_dir", fixtures / "history_format_1", view=view)
    expect(page.locator(".key > span")).to_have_text(["log_dir", "sums, 2026-03-01"])
    expect(chart(page, "train/reward").locator(".series")).to_have_count(2)
    expect(page.locator(".prompt")).to_have_text("bbbcccddccbcccbcccccccbcc")
    expect(page.locator(".answer pre")).to_have_text(["c"])


def test_an_open_page_follows_a_run_and_keeps_the_readers_place(page, tmp_path):
    watcher = Watcher([tmp_path / "logs"], tmp_path / "page.html")
    watcher.refresh()
    page.set_viewport_size({"width": 390, "height": 600})
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator("#live")).to_contain_text("Waiting for a run")
    log_steps(first := start_run(tmp_path / "logs/first", 0, {"lr": 1}, phase="refit"), range(6), 0.01)
    watcher.refresh()
    expect(page.locator("#runs")).to_contain_text("Running5 of 20")
    page.locator("#group-validation summary").click()
    reading = chart(page, "train/lr")
    reading.locator(".chart").focus()
    press(page, "ArrowLeft")
    top = reading.bounding_box()["y"]
    assert page.evaluate("scrollY") > 600
    log_steps(first, range(6, 9), 0.01)
    log_steps(start_run(tmp_path / "logs/second", 1, {"lr": 2}), range(6), 0.02)
    watcher.refresh()
    expect(reading.locator(".tip")).to_have_text("Step 4second0.02first0.01")
    expect(page.locator("#runs")).to_contain_text("8 of 20")
    expect(reading.locator(".chart")).to_be_focused()
    expect(page.locator("#group-validation")).to_have_attribute("open", "")
    assert reading.bounding_box()["y"] == pytest.approx(top, abs=1)
