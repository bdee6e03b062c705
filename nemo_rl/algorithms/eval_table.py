"""An eval's table: a column for each model, and a block of metrics for each data set."""

from collections.abc import Iterator, Mapping

from nemo_rl.config.metrics import logged_ks
from nemo_rl.rollout.prompt_scores import PromptScores
from nemo_rl.rollout.validation import HOW_TO_GET_ACCURACY
from nemo_rl.tracking.estimates import Estimate

_WITHOUT_INTERVALS = ("avg_length", "truncation_rate", "all_equal_rate")


def eval_table(scores: Mapping[str, PromptScores], n: int) -> list[str]:
    """The lines to print, given `n` responses to each prompt."""
    by_model = {model: own.by("dataset") for model, own in scores.items()}
    baseline, *others = scores
    blocks = [(name, {model: by_model[model][name] for model in scores}) for name in by_model[baseline]]
    blocks += [("All data sets", dict(scores))] * (len(blocks) > 1)
    rows = [row for title, block in blocks for row in _block(title, block, n)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(scores) + 1)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    lines += [
        "",
        f"Each prompt has {n} response{'s' * (n > 1)}. In brackets are 95% confidence intervals over prompts.",
    ]
    if others:
        lines.append(f"A difference is paired with {baseline} by prompt. A * marks one whose interval leaves out 0.")
    if any("accuracy" not in own.estimates() for own in scores.values()):
        lines.append(f"Accuracy and pass@k need rewards that say which responses are right. {HOW_TO_GET_ACCURACY}.")
    return lines


def _block(title: str, scores: Mapping[str, PromptScores], n: int) -> Iterator[list[str]]:
    baseline, *others = scores.values()
    estimates = [own.estimates() for own in scores.values()]
    differences = [own.minus(baseline) for own in others]
    known = {name for own in estimates for name in own}
    rewards = sorted(name for name in known if name.startswith("reward/"))

    yield [""] * (len(scores) + 1)
    yield [f"{title} ({len(baseline.examples):,} prompts)", *scores]
    for name in ["accuracy", *(f"pass@{k}" for k in logged_ks(n)[1:]), "reward", *rewards]:
        if name in known:
            yield [f"  {name}", *(_cell(own.get(name)) for own in estimates)]
        if any(name in own for own in differences):
            yield ["    difference", "", *(_difference(own.get(name)) for own in differences)]
    for name in _WITHOUT_INTERVALS if n > 1 else _WITHOUT_INTERVALS[:2]:
        if name in known:
            yield [f"  {name}", *(_number(own[name].value) for own in estimates)]
    counts = [own.counts() for own in scores.values()]
    for name in ("dropped_prompts", "verifier_failures"):
        if any(own[name] for own in counts):
            yield [f"  {name}", *(f"{own[name]:,}" for own in counts)]


def _cell(estimate: Estimate | None, sign: str = "") -> str:
    return "{} [{}, {}]".format(*(_number(value, sign) for value in estimate)) if estimate else "-"


def _difference(estimate: Estimate | None) -> str:
    return _cell(estimate, "+") + " *" * bool(estimate and not estimate.low <= 0 <= estimate.high)


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.{3 if abs(value) < 10 else 1}f}"
