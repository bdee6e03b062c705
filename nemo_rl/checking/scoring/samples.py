"""A run's logged samples, scored by the recipe as it is now, beside what they earned then."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

from nemo_rl.checking.scoring.scorer import Scorer, Transcript
from nemo_rl.checking.scoring.text import FAILED, SOLVED, TOTAL, excerpt, mean, names_in, number, values_of, weight_of
from nemo_rl.checking.text import table
from nemo_rl.config.secrets import concealer
from nemo_rl.data.dataset import Example
from nemo_rl.data.splits import Source
from nemo_rl.environments.environment import Environment
from nemo_rl.environments.score import NONE_APPLIES, Score
from nemo_rl.errors import UserError
from nemo_rl.tracking.sample_files import SampleFile, find_files
from nemo_rl.tracking.samples import LoggedSample, read_samples

_MOST_SHOWN = 10
_NO_ROW = "no row of the recipe's data has their prompt"
_SEVERAL_ROWS = "several different rows have their prompt, and the samples do not say which was theirs"
_NO_TURNS = "version 1 of the samples does not keep an episode's turns apart"


@dataclass(frozen=True)
class _Group:
    file: SampleFile
    samples: list[LoggedSample]

    def transcripts(self) -> Iterator[Transcript]:
        steps = (self.file.step or 0) - (self.file.kind == "train")
        for sample in self.samples:
            plain = Transcript.of(sample.response, "length" if sample.finish_reason == "length" else "stop", steps)
            yield Transcript(sample.messages, plain.finish_reason, steps) if sample.messages else plain


@dataclass(frozen=True)
class _Rescored:
    file: SampleFile
    example: Example
    sample: LoggedSample
    score: Score

    @property
    def before(self) -> dict[str, float]:
        values = self.sample.components | {SOLVED: self.sample.solved, TOTAL: self.sample.reward}
        values |= {FAILED: 1} if self.sample.error not in (None, NONE_APPLIES) else {}
        return {name: float(value) for name, value in values.items() if value is not None}

    @property
    def now(self) -> dict[str, float]:
        return values_of(self.score)

    def changes(self) -> dict[str, float]:
        """The size of each change. A name that only one side has is no change, but a reward that fails on one is."""
        before, now = self.before, self.now
        sizes = {name: abs(now[name] - before[name]) for name in now if name in before}
        sizes |= {TOTAL: math.inf} if (TOTAL in before) != (TOTAL in now) else {}
        return {name: size for name, size in sizes.items() if size > 1e-9}


def score_samples(scorer: Scorer, datasets: Sequence[Source[Example]], path: Path, limit: int) -> Iterator[str]:
    """Paragraphs on up to `limit` groups, from the latest step back."""
    found = _groups(sorted(find_files(path), key=lambda file: -(file.step or 0)))
    groups = list(islice(found, limit or None))
    if not groups:
        raise UserError(f"--samples {path}: it holds no samples.\n  Name a run's log folder, or a file of samples.")
    candidates = _by_prompt(datasets, groups)
    matched: list[tuple[_Group, Example]] = []
    left_out = Counter[str]()
    for group in groups:
        example = _row_of(group.samples[0], candidates[group.samples[0].prompt], scorer)
        if isinstance(example, str):
            left_out[example] += len(group.samples)
        else:
            matched.append((group, example))
    if not matched:
        cause = f"--samples {path}: none can be scored, since {' or '.join(left_out)}."
        raise UserError(f"{cause}\n  Use the recipe and the overrides of that run, or score newer samples.")

    scores = scorer.score([(example, list(group.transcripts())) for group, example in matched])
    by_environment = defaultdict[str, list[_Rescored]](list)
    for (group, example), own in zip(matched, scores, strict=True):
        pairs = zip(group.samples, own, strict=True)
        by_environment[example.env_name] += [_Rescored(group.file, example, *pair) for pair in pairs]
    for name, rescored in by_environment.items():
        yield from _comparison(scorer.environments[name], rescored)
    yield from (f"warning: {count} samples are left out, since {cause}." for cause, count in left_out.items())
    if next(found, None):
        yield f"These are the latest {limit} groups. To score them all, add --limit 0."


def _groups(files: Sequence[SampleFile]) -> Iterator[_Group]:
    for file in files:
        for _, samples in groupby(read_samples(file.path), lambda sample: (sample.group, sample.prompt)):
            yield _Group(file, list(samples))


def _by_prompt(datasets: Sequence[Source[Example]], groups: Sequence[_Group]) -> dict[str, list[Example]]:
    """The rows with each of the groups' prompts. A place alone would name another row once a file is edited."""
    rows: dict[str, list[Example]] = {group.samples[0].prompt: [] for group in groups}
    unseen = {(group.samples[0].prompt, group.samples[0].row) for group in groups}
    conceal = concealer()
    for example in (dataset.example(int(row)) for dataset in datasets for row in dataset.rows):
        if (prompt := conceal(example.messages[-1]["content"])) in rows:
            rows[prompt].append(example)
            unseen.discard((prompt, example.place))
            if not unseen:
                break
    return rows


def _row_of(sample: LoggedSample, candidates: list[Example], scorer: Scorer) -> Example | str:
    """The sample's row, or why it cannot be scored."""
    candidates = [example for example in candidates if example.place == sample.row] or candidates
    candidates = [example for example in candidates if example.dataset == sample.dataset] or candidates
    if not candidates:
        return _NO_ROW
    first = candidates[0]
    if any((other.row, other.env_name) != (first.row, first.env_name) for other in candidates[1:]):
        return _SEVERAL_ROWS
    env = scorer.config.env[first.env_name]
    has_turns = scorer.config.online.max_rollout_turns > 1 and (env.step or env.tools or env.episode_runner)
    return _NO_TURNS if has_turns and sample.format_version == 1 else first


def _comparison(environment: Environment, rescored: Sequence[_Rescored]) -> Iterator[str]:
    before, now = [own.before for own in rescored], [own.now for own in rescored]
    changed = [(own, changes) for own in rescored if (changes := own.changes())]
    counts = Counter(name for _, changes in changed for name in changes)
    comparable = {TOTAL} | ({name for own in before for name in own} & {name for own in now for name in own})
    rows = [
        (
            name,
            weight_of(environment, name),
            mean(environment, name, before),
            mean(environment, name, now),
            str(counts[name]) if name in comparable else "-",
        )
        for name in names_in(environment, now + before)
        if name != SOLVED or any(SOLVED in own for own in now)  # without solved_by, only a whole batch says
    ]
    title = f"env.{environment.name}: {len(changed):,} of {len(rescored):,} samples changed"
    yield f"{title}\n{table([('mean', 'weight', 'logged', 'now', 'changed'), *rows])}"
    if environment.config.episode_runner:
        yield "The episode runner was not run, so the rewards of replies that it makes itself are missing now."
    changed.sort(key=lambda pair: (-pair[1].get(TOTAL, 0), -max(pair[1].values())))
    if changed:
        yield "\n".join(["The largest changes:", *(_change(*pair) for pair in changed[:_MOST_SHOWN])])


def _change(own: _Rescored, changes: dict[str, float]) -> str:
    def shown(values: dict[str, float], name: str) -> str:
        return number(values[name]) if name in values else "none"

    moves = ", ".join(f"{name.strip('()')} {shown(own.before, name)} -> {shown(own.now, name)}" for name in changes)
    gold = "" if own.example.gold is None else f" (gold {excerpt(own.example.gold)})"
    return f"  {own.example.place}, in {own.file.path.name}: {moves}\n    {excerpt(own.sample.response)}{gold}"
