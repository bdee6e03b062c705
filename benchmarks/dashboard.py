"""How long the dashboard of a large history takes to write and to open. The history is made up.

uv run python benchmarks/dashboard.py /tmp/dashboard-benchmark [--recipes 100] [--nights 365]
"""

import argparse
import resource
import shutil
import statistics
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from nemo_rl.suites.dashboard.page import write_page
from nemo_rl.suites.dashboard.sources import read_recipes
from nemo_rl.tracking import history
from nemo_rl.tracking.digest import Digest, MetricSeries, Response, SampledStep

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.unit.dashboard.browser import launch

STEPS = np.arange(1, 101)
PHASES = {
    "generation": 60,
    "reward_calculation": 2,
    "policy_and_reference_logprobs": 9,
    "policy_training": 25,
    "prepare_for_generation/total": 6,
}


def made_up_samples(random: np.random.Generator) -> list[SampledStep]:
    """As many and as long as a history keeps, of words with a language's spread, so that they pack like text."""
    letters = np.array(list("etaoinshrdlucmfw0123"))
    words = np.array(["".join(random.choice(letters, random.integers(2, 9))) for _ in range(3000)])

    def text(length: int) -> str:
        return " ".join(words[random.zipf(1.2, length // 4) % len(words)])[:length]

    def group(number: int) -> list[Response]:
        prompt = text(400)
        return [
            Response(group=number, prompt=prompt, response=text(2000), finish_reason="stop", reward=r) for r in (1, 0)
        ]

    steps = [*(("train", step) for step in (1, 21, 41, 60, 80, 100)), ("val", 0), ("val", 100)]
    return [SampledStep(kind=k, step=s, responses=[r for n in range(4) for r in group(n)]) for k, s in steps]


def made_up_series(
    random: np.random.Generator, scale: float, learning: float, slowdown: float
) -> dict[str, MetricSeries]:
    def noisy(values: np.ndarray | float, spread: float) -> np.ndarray:
        return values * np.exp(random.normal(0, spread, len(STEPS)) + random.normal(0, spread / 3))

    curve = 0.2 + 0.6 * learning * (1 - np.exp(-STEPS / 30))
    timing = {f"timing/train/{name}": noisy(seconds * scale, 0.08) for name, seconds in PHASES.items()}
    timing["timing/train/generation"] *= slowdown
    values = timing | {
        "timing/train/total_step_time": sum(timing.values()) + scale,
        "train/reward": noisy(curve, 0.05),
        "train/token_mult_prob_error": 1 + noisy(0.012, 0.1),
        "train/mean_gen_tokens_per_sample": noisy(900 + 8 * STEPS, 0.05),
        "train/approx_entropy": noisy(1 - curve, 0.05),
        "train/grad_norm": noisy(0.3, 0.2),
        "performance/gpu_memory_gb": noisy(60 + STEPS / 50, 0.005),
    }
    series = {name: MetricSeries(steps=STEPS.tolist(), values=own.round(7).tolist()) for name, own in values.items()}
    accuracy = noisy(curve, 0.02)[9::10].round(4).tolist()
    return series | {"validation/accuracy": MetricSeries(steps=STEPS[9::10].tolist(), values=accuracy)}


def write_history(folder: Path, recipes: int, nights: int) -> None:
    """About one run in 50 starts a few nights of trouble. Runs too old for the page to show responses get none."""
    random = np.random.default_rng(0)
    samples = [made_up_samples(random) for _ in range(16)]  # far enough apart that gzip sees no repeat
    commits = [random.bytes(20).hex() for _ in range(nights)]
    first = datetime.now(UTC).replace(hour=2) - timedelta(days=nights - 1)
    for recipe in range(recipes):
        scale, trouble, lasts, config = random.uniform(0.2, 3), "", 0, 0
        for night in range(nights):
            if (lasts := lasts - 1) <= 0:
                trouble = random.choice(["", "failed", "unfinished", "slow"], p=[0.98, 0.007, 0.007, 0.006])
                lasts = random.integers(1, 5) if trouble else 0
            config += int(random.random() < 0.01)
            series = made_up_series(random, scale, 0.3 if trouble == "failed" else 1, 1.7 if trouble == "slow" else 1)
            reward = series["train/reward"].values[-1]
            run = history.Run(
                recipe=f"grpo-model{recipe:03d}-{2 ** (recipe % 5)}n8g-megatron",
                suite="nightly",
                started=first + timedelta(days=night),
                commit=commits[night],
                subject=f"A made-up commit, number {night}",
                config_hash=f"{recipe:06x}{config:06x}",
                status=trouble if trouble in ("failed", "unfinished") else "passed",
                checks=[
                    history.Check(expression='data["train/reward"]["100"] > 0.5', value=reward, passed=reward > 0.5)
                ],
                error="policy rank 3 died: its process ended without warning." if trouble == "unfinished" else "",
                gpu_hours=8 * scale,
            )
            kept = samples[(recipe + night) % 16] if nights - night <= max(40, 100 // recipes) else []
            digest = Digest(series=series, samples=kept, settings={"grpo.seed": config})
            ancestry = history.Ancestry(committed=int(run.started.timestamp()), depth=night + 1)
            entry = history.Entry(format_version=history.FORMAT_VERSION, run=run, digest=digest, ancestry=ancestry)
            history.write(folder, entry)


def seconds_to_show(page_file: Path, view: str, selector: str) -> list[float]:
    """From the start of navigation to the frame after the view is drawn, each time in a new context."""
    seconds = []
    with sync_playwright() as playwright:
        browser = launch(playwright)
        for _ in range(5):
            with browser.new_context(viewport={"width": 1440, "height": 900}, offline=True) as context:
                page = context.new_page()
                page.goto(page_file.resolve().as_uri() + view)
                page.wait_for_selector(selector)
                painted = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
                seconds.append(page.evaluate(painted) / 1000)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the history, which is used again if it is there, and the page")
    parser.add_argument("--recipes", type=int, default=100)
    parser.add_argument("--nights", type=int, default=365)
    arguments = parser.parse_args()
    if not shutil.which("chromium"):
        parser.error("it needs chromium on PATH")
    folder, page_file = (
        arguments.folder / f"{arguments.recipes}x{arguments.nights}",
        arguments.folder / "dashboard.html",
    )
    if len(history.files(folder)) != arguments.recipes * arguments.nights:
        write_history(folder, arguments.recipes, arguments.nights)
    start = time.process_time()
    recipes = read_recipes([folder], None)
    write_page(recipes, page_file)
    stored = sum(path.stat().st_size for path in history.files(folder))
    print(f"{sum(map(len, recipes.values()))} runs, {stored / 1e6:.0f} MB of history")
    print(
        f"The page: {page_file.stat().st_size / 1e6:.1f} MB, written in {time.process_time() - start:.0f} CPU-seconds"
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
    newest = "&".join(f"compare={name}@{recipes[name][-1].run.day}" for name in list(recipes)[:3])
    views = {
        "The overview": ("", "table.grid"),
        "A link to a recipe": (f"#recipe={max(recipes)}", "#reward svg"),
        "A comparison of three": (f"#{newest}", ".series"),
    }
    for name, (view, selector) in views.items():
        seconds = seconds_to_show(page_file, view, selector)
        print(f"{name} opens in {statistics.median(seconds):.2f} s (median of 5; at most {max(seconds):.2f} s)")


if __name__ == "__main__":
    main()
