"""Finding, filtering and sorting logged samples, in memory that does not grow with the run."""

import heapq
import json
import math
import operator
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from pydantic_core import to_json

from nemo_rl.errors import UserError, closest, did_you_mean
from nemo_rl.tracking.sample_files import SampleFile
from nemo_rl.tracking.samples import LoggedSample, read_samples

_FIELDS = ("reward", "advantage", "length", "step")
_OPERATORS = {"<=": operator.le, ">=": operator.ge, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
_OPERATORS |= {"==": operator.eq, "=": operator.eq}


class Match(NamedTuple):
    file: SampleFile
    sample: LoggedSample

    def number(self, name: str) -> float | None:
        """One of `_FIELDS`, or a named reward, which may be written as in the metrics."""
        if name in _FIELDS:
            return self.file.step if name == "step" else getattr(self.sample, name)
        return self.sample.components.get(name.removeprefix("reward/"))

    def to_json(self) -> str:
        place = {"kind": self.file.kind, "step": self.file.step, "model": self.file.model}
        return to_json(place | self.sample.model_dump(), ensure_ascii=True, inf_nan_mode="null").decode()


class Comparison(NamedTuple):
    name: str
    operator: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Comparison":
        found = re.fullmatch(
            rf"\s*([^<>=!]+?)\s*({'|'.join(_OPERATORS)})\s*([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)\s*", text
        )
        if not found:
            raise UserError(f"--where {text}: this is no comparison.\n  Write one such as 'reward<0.5', in quotes.")
        return cls(found[1], found[2], float(found[3]))

    def holds(self, match: Match) -> bool:
        value = match.number(self.name)
        return value is not None and _OPERATORS[self.operator](round(value, 9), round(self.bound, 9))


@dataclass
class SampleFilter:
    dataset: str | None = None
    row: str | None = None
    comparisons: Sequence[Comparison] = ()
    solved: bool | None = None
    errors: bool = False
    truncated: bool = False
    text: str | None = None
    sorted_by: str | None = None
    needs_verdicts: bool = False
    read: int = 0
    lacking: Counter[str] = field(default_factory=Counter)  # by field, the samples that could not be judged without it

    def matches(self, files: Iterable[SampleFile]) -> Iterator[Match]:
        """Once all is read, a data set or a reward that no sample has is refused."""
        datasets = set[str]()
        rewards = set[str]()
        for file in files:
            for sample in read_samples(file.path):
                self.read += 1
                datasets.add(sample.dataset or "")
                rewards.update(sample.components)
                if self._accepts(match := Match(file, sample)):
                    yield match
        if self.dataset and datasets - {""}:
            _require("data set", self.dataset, datasets - {""})
        for name in filter(None, [self.sorted_by, *(comparison.name for comparison in self.comparisons)]):
            _require("number or reward", name.removeprefix("reward/"), {*_FIELDS, *rewards})

    def _accepts(self, match: Match) -> bool:
        sample = match.sample
        needed = {"dataset": self.dataset, "row": self.row, "solved": self.needs_verdicts or self.solved is not None}
        if sample.format_version == 1:
            needed |= {own.name: True for own in self.comparisons if own.name in ("length", "advantage")}
        if lacking := [name for name, is_needed in needed.items() if is_needed and getattr(sample, name) is None]:
            self.lacking.update(lacking)
            return False
        texts = sample.prompt, sample.response, sample.error or ""
        return (
            self.dataset in (None, sample.dataset)
            and (self.row is None or _is_row(sample.row or "", self.row))
            and self.solved in (None, sample.solved)
            and (not self.errors or sample.error is not None or sample.reward is None)
            and (not self.truncated or sample.finish_reason == "length")
            and all(comparison.holds(match) for comparison in self.comparisons)
            and (self.text is None or any(self.text.casefold() in text.casefold() for text in texts))
        )


def _is_row(place: str, wanted: str) -> bool:
    """`12` and `mine.csv:12` both name data/mine.csv:12, and neither names data/mine.csv:112."""
    return place.endswith(wanted) and not place.removesuffix(wanted)[-1:].isalnum()


def _require(what: str, name: str, known: set[str]) -> None:
    if name not in known:
        remedy = did_you_mean(closest(name, known), f"They have {', '.join(sorted(known)[:20])}.")
        raise UserError(f"These samples have no {what} called {name}.\n  {remedy}")


def in_order(matches: Iterable[Match], name: str, descending: bool, limit: int | None) -> Iterator[Match]:
    """Samples without that number come last, and equal ones keep their order."""

    def key(match: Match) -> float:
        value = match.number(name)
        return math.inf if value is None or math.isnan(value) else -value if descending else value

    if limit:
        yield from heapq.nsmallest(limit, matches, key)
        return
    with closing(_temporary_database()) as database:
        database.execute("create table samples (key, path, kind, step, model, sample)")
        rows = ((key(m), bytes(m.file.path), *m.file[1:], m.sample.model_dump_json()) for m in matches)
        database.executemany("insert into samples values (?, ?, ?, ?, ?, ?)", rows)
        for _, path, *file, sample in database.execute("select * from samples order by key, rowid"):
            yield Match(SampleFile(Path(os.fsdecode(path)), *file), LoggedSample.model_validate_json(sample))


def uniform_prompts(matches: Iterable[Match], solved: bool) -> Iterator[dict[str, Any]]:
    """The prompts whose responses were all solved, or all unsolved. Those with the most responses come first."""
    with closing(_temporary_database()) as database:
        database.execute("create table prompts (key primary key, about, responses, solved, errors, first, last)")
        database.executemany(
            """insert into prompts values (?, ?, ?, ?, ?, ?, ?) on conflict do update set
            responses = responses + excluded.responses, solved = solved + excluded.solved,
            errors = errors + excluded.errors, last = excluded.last""",
            _tallies(matches),
        )
        query = """select about, responses, errors, first, last from prompts where solved = responses * ?
            order by responses desc, rowid"""
        for about, *counts in database.execute(query, [solved]):
            yield json.loads(about) | dict(zip(("responses", "errors", "first_step", "last_step"), counts, strict=True))


def _tallies(matches: Iterable[Match]) -> Iterator[tuple[Any, ...]]:
    for (file, _), group in groupby(matches, lambda match: (match.file, match.sample.group)):
        samples = [match.sample for match in group]
        about = samples[0].model_dump_json(include={"dataset", "row", "prompt", "gold"})
        solved = sum(bool(sample.solved) for sample in samples)
        errors = sum(sample.reward is None for sample in samples)
        yield xxhash.xxh3_128_digest(about.encode()), about, len(samples), solved, errors, file.step, file.step


def _temporary_database() -> sqlite3.Connection:
    """SQLite keeps a database without a name in a temporary file, with a cache of a few megabytes."""
    return sqlite3.connect("")
