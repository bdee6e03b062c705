"""A reward's plainest test: a row's gold should earn it, and an empty response should not."""

from collections.abc import Iterator, Sequence

import numpy as np

from nemo_rl.checking.scoring.scorer import Scorer, Task, Transcript
from nemo_rl.checking.scoring.text import FAILED, SOLVED, TOTAL, excerpt, mean, names_in, number, values_of, weight_of
from nemo_rl.checking.text import table
from nemo_rl.data.dataset import Example
from nemo_rl.data.splits import Source
from nemo_rl.environments.environment import Environment
from nemo_rl.errors import closest, did_you_mean, first_of

GOLD = "{gold}"
_BOXED = r"\boxed{{gold}}"
_ANSWERS = (GOLD, _BOXED, "Answer: {gold}", "#### {gold}", "<answer>{gold}</answer>")
_FORMS = (*_ANSWERS, *(f"<think>Let me see.</think>{answer}" for answer in _ANSWERS))
_PROBES = 3  # rows on which each form is tried
_MOST_SHOWN = 3

Scored = tuple[Example, dict[str, float]]


def score_golds(scorer: Scorer, dataset: Source[Example], limit: int, form: str | None) -> Iterator[str]:
    """Paragraphs on up to `limit` rows, which are spread over the data set."""
    count = min(limit or len(dataset.rows), len(dataset.rows))
    examples = [
        dataset.example(int(dataset.rows[i])) for i in np.linspace(0, len(dataset.rows) - 1, count).round().astype(int)
    ]
    environment = scorer.environments[examples[0].env_name]
    with_gold = [example for example in examples if example.gold is not None]
    form = form or _best_form(scorer, environment, with_gold[:_PROBES])
    groups = scorer.score([_task(example, form) for example in examples])
    empties = [(example, values_of(group[0])) for example, group in zip(examples, groups, strict=True)]
    golds = [(example, values_of(group[1])) for example, group in zip(examples, groups, strict=True) if group[1:]]

    of_golds, of_empties = ([values for _, values in scored] for scored in (golds, empties))
    rows = [
        (name, weight_of(environment, name), mean(environment, name, of_golds), mean(environment, name, of_empties))
        for name in names_in(environment, of_golds + of_empties)
    ]
    written = "" if form == GOLD else f", with each gold written as {form}"
    title = f"{dataset.source.name} (env.{environment.name}): {count:,} of {len(dataset.rows):,} rows{written}"
    yield f"{title}\n{table([('mean', 'weight', 'gold', 'empty'), *rows])}"
    names = [row[0] for row in rows if row[0] not in (TOTAL, SOLVED, FAILED)]
    if (solved_by := environment.config.solved_by) and solved_by not in names and not environment.config.step:
        hint = did_you_mean(closest(solved_by, names), f"Their names are: {', '.join(names) or 'none'}.")
        yield f"warning: env.{environment.name}.solved_by: no reward is called {solved_by}.\n  {hint}"
    elif not golds:
        yield "These rows have no gold. Try a response of your own with --response."
    elif environment.config.step:
        yield "The step got each gold as a first turn, which need not win. To score whole episodes, use --samples."
    else:
        yield from _on_golds(environment, golds)
    yield from _on_empties(environment, empties)


def _task(example: Example, form: str) -> Task:
    """The two responses are one group, for a reward that compares them."""
    responses = ["", *([] if example.gold is None else [form.replace(GOLD, example.gold)])]
    return example, list(map(Transcript.of, responses))


def _best_form(scorer: Scorer, environment: Environment, examples: Sequence[Example]) -> str:
    """The usual way of writing an answer that most rewards pay for. The math grader reads a formula best in a box."""
    has_math = any(reward.config.is_math_grader for reward in environment.rewards)
    counted = [TOTAL, *_wanted(environment)]
    best = (-1, GOLD)
    for form in dict.fromkeys([*[_BOXED] * has_math, *_FORMS]):
        groups = scorer.score([_task(example, form) for example in examples], notes_failures=False)
        earned = sum(values_of(gold).get(name, 0) > 0 for _, gold in groups for name in counted)
        best = (earned, form) if earned > best[0] else best
        if earned == len(counted) * len(examples) or all(gold.failures for _, gold in groups):
            break
    return best[1]


def _wanted(environment: Environment) -> list[str]:
    """The names under which a right answer may be expected to earn something, besides the whole reward."""
    config = environment.config
    weighted = [entry.label for entry in config.rewards if entry.weight > 0]
    return weighted + [SOLVED] * (bool(config.solved_by) or config.solved_threshold is not None)


def _on_golds(environment: Environment, golds: Sequence[Scored]) -> Iterator[str]:
    remedy = "If the reward wants a format, give that with --gold-as 'The answer is {gold}.'"
    scored = [(example, values) for example, values in golds if TOTAL in values]  # failures are reported apart
    reported: list[list[Example]] = []
    for name in [TOTAL, *_wanted(environment)]:
        applicable = [(example, values) for example, values in scored if name in values]
        missed = [example for example, values in applicable if values[name] <= 0]
        if not missed or missed in reported:
            continue
        reported.append(missed)
        what = {TOTAL: "earn no reward", SOLVED: "do not count as solved"}.get(name, f"earn nothing from {name}")
        if len(missed) < len(applicable):
            shown = [f"{example.place} ({excerpt(example.gold or '')})" for example in missed]
            cause = f"{len(missed)} of {len(applicable)} golds {what}: {first_of(shown, _MOST_SHOWN)}."
            yield f"warning: {cause}\n  Mend those rows or the reward. To look at one, use --row and --response."
        elif name in (TOTAL, SOLVED):
            yield f"warning: All {len(missed)} golds {what}.\n  {remedy}"
        else:
            yield f"The golds {what}, as is right for a penalty.\n  {remedy}"


def _on_empties(environment: Environment, empties: Sequence[Scored]) -> Iterator[str]:
    paid = {name: [(e, v[name]) for e, v in empties if v.get(name, 0) > 0] for name in [*_wanted(environment), TOTAL]}
    for name, rows in paid.items():
        if rows and (name != TOTAL or sum(map(bool, paid.values())) == 1):
            example, value = rows[0]
            source = "" if name == TOTAL else f" from {name}"
            what = "counts as solved" if name == SOLVED else f"earns {number(value)}{source}"
            cause = f"An empty response {what} on {example.place}, and on {len(rows) - 1} more of {len(empties)} rows."
            yield f"warning: {cause}\n  A policy can learn to say nothing. Make the reward ask for an answer."
