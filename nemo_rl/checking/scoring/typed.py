"""Responses that the user has typed, scored as one group for one row."""

import re
from collections.abc import Iterator, Sequence

from nemo_rl.checking.scoring.scorer import Scorer, Transcript
from nemo_rl.checking.scoring.text import excerpt, names_in, number, values_of, weight_of
from nemo_rl.checking.text import table
from nemo_rl.data.dataset import Example
from nemo_rl.data.splits import Source
from nemo_rl.environments.score import NONE_APPLIES
from nemo_rl.errors import UserError


def find_row(datasets: Sequence[Source[Example]], row: str | None) -> Example:
    """`row` is the end of a row's place, such as `12` or `capitals.csv:12`. Without it, the first row is taken."""
    ending = re.compile(rf"(^|[/: ]){re.escape(row or '')}\Z")
    for dataset in datasets:
        for example in map(dataset.example, map(int, dataset.rows)):
            if row is None or ending.search(example.place):
                return example
    spans = (" to ".join(dataset.example(int(dataset.rows[end])).place for end in (0, -1)) for dataset in datasets)
    raise UserError(f"--row {row}: there is no such row in use.\n  Give one from {'; '.join(spans)}, or its number.")


def score_typed(scorer: Scorer, example: Example, responses: Sequence[str]) -> Iterator[str]:
    environment = scorer.environments[example.env_name]
    (scores,) = scorer.score([(example, list(map(Transcript.of, responses)))])
    gold = "none" if example.gold is None else excerpt(example.gold)
    prompt = excerpt(example.messages[-1]["content"])
    yield f"{example.place} (env.{environment.name})\n  prompt: {prompt}\n  gold: {gold}"
    for response, score in zip(responses, scores, strict=True):
        values = values_of(score)
        rows = [
            (name, weight_of(environment, name), number(values.get(name))) for name in names_in(environment, [values])
        ]
        lines = [f"Response: {excerpt(response)}", table([("", "weight", "value"), *rows])]
        lines += [f"  {name}: {excerpt(text)}" for name, text in score.extras.items()]
        lines += [f"  It would not be trained on: {NONE_APPLIES}."] * (score.error == NONE_APPLIES)
        if environment.config.step and "" not in score.failures:
            replies = scorer.replies[response].messages
            lines += [f"  The step replies as {m['role']}: {excerpt(m['content'])}" for m in replies]
            lines += ["  The step ends the episode."] * (not replies)
        yield "\n".join(lines)
