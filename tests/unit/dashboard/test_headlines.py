"""What the overview says of a sequence of nights."""

import random
import re
from collections import namedtuple
from datetime import timedelta

import pytest

from nemo_rl.suites.dashboard.overview import overview
from nemo_rl.suites.dashboard.recipes import judge_recipes
from nemo_rl.suites.dashboard.sources import Summary
from nemo_rl.tracking.digest import Digest
from nemo_rl.tracking.history import Ancestry, Entry
from tests.unit.dashboard.nights import FIRST, NEVER_STARTED, checked, commit, crashed, dashboard, record, run

GOOD, BAD, SLOW, EDITED = checked(c=True), checked(c=False), {"generation": 16}, {"seed": 2, "config_hash": "two"}
NIGHTS = {
    "a check fails, then a crash": (
        [*[BAD] * 4, crashed()],
        "1 recipe broke",
        [("still", "check", 3, 2, 4), ("new", "unfinished", 7, 6, 1)],
    ),
    "a check fails, then a slowdown": (
        [*[BAD] * 4, BAD | SLOW],
        "1 recipe broke",
        [("still", "check", 3, 2, 5), ("new", "signal", 7, 6, 1)],
    ),
    "no start, then a check fails": (
        [NEVER_STARTED, BAD],
        "1 recipe broke",
        [("ended", "unstarted", 3, 2, 1), ("new", "check", 4, 2, 1)],
    ),
    "an older commit passes": (
        [BAD, GOOD | {"commit": commit(1), "started": FIRST + timedelta(days=3, hours=1)}],
        "1 recipe broke",
        [("new", "check", 3, 2, 1)],
    ),
    "an older commit fails": (
        [GOOD, BAD | {"commit": commit(1)}],
        "Nothing is broken at the newest commit",
        [("ended", "check", 1, 1, 1)],
    ),
    "the same commit passes": ([BAD, GOOD | {"commit": commit(3)}], "Nothing is broken", [("ended", "check", 3, 2, 1)]),
    "a fix that is not committed": (
        [BAD, GOOD | {"commit": commit(3), "subject": " (with uncommitted changes)"}],
        "1 recipe still broken",
        [("still", "check", 3, 2, 1)],
    ),
    "a slowdown, then a key": (
        [GOOD | SLOW, GOOD | SLOW | EDITED],
        "1 recipe still broken",
        [("still", "signal", 3, 2, 2)],
    ),
    "a key doubles the time": ([GOOD | SLOW | EDITED], "1 recipe broke", [("new", "signal", 3, 2, 1)]),
}


@pytest.mark.parametrize(("nights", "headline", "news"), NIGHTS.values(), ids=NIGHTS)
def test_each_fault_has_its_own_commits(tmp_path, nights, headline, news):
    for night, fields in enumerate([GOOD] * 3 + nights):
        record(tmp_path, night, **fields)
    shown, _ = dashboard(tmp_path / "page.html", tmp_path)
    assert shown["headline"]["text"] == headline
    assert [
        (own["kind"], own["faults"][0]["kind"], *(int(own[end]["commit"][:4]) for end in ENDS), len(own["bad"]))
        for own in shown["news"]
    ] == news


@pytest.mark.parametrize(
    ("last", "nights", "headline"),
    [
        (GOOD, 2, "1 recipe did not run"),
        (GOOD, 30, "1 recipe did not run"),
        (GOOD, 31, "Nothing is broken"),
        (BAD, 90, "1 recipe still broken"),
    ],
)
def test_a_missing_recipe_stays_missing_for_a_month_and_a_broken_one_stays_broken(tmp_path, last, nights, headline):
    record(tmp_path, 0, "missing", **last)
    for night in (0, 1, nights):
        record(tmp_path, night, **GOOD)
    assert dashboard(tmp_path / "page.html", tmp_path)[0]["headline"]["text"] == headline


ENDS = ("first_bad", "last_good")
# `shown` maps each fault that the run could show to whether it did. Commit n has the ancestors `ancestors[n]`.
Seen = namedtuple("Seen", "recipe night commit time shown")


def made_up_nights(generator, with_ancestry, with_branches):
    """Three good nights, and then reruns, crashes and gaps, on commits whose faults come and go."""
    ancestors, faults, head, seen, summaries = [{0}], [set()], 0, [], {"a": [], "b": []}

    def add_commit(parent):
        ancestors.append(ancestors[parent] | {len(ancestors)})
        flipped = {(r, f) for r in "ab" for f in ("x", "y", "time", "unfinished") if generator.random() < 0.08}
        faults.append(faults[parent] ^ flipped)
        return len(ancestors) - 1

    for night in range(generator.randint(4, 12)):
        sittings = [0]
        if night >= 3:
            for _ in range(generator.randint(0, 3 if with_ancestry else 1)):
                head = add_commit(head)
            sittings = [head, *(generator.randrange(len(ancestors)) for _ in range(generator.choice([0, 0, 1, 2])))]
            if with_branches and generator.random() < 0.4:
                sittings.append(add_commit(generator.randrange(len(ancestors))))
        for hour, number in enumerate(sittings):
            for recipe in "ab" if night < 3 else generator.choice(["ab", "ab", "ab", "a", "b"]):
                has = {fault for own, fault in faults[number] if own == recipe}
                has ^= (
                    {generator.choice(["x", "unfinished", "unstarted"])}
                    if night >= 3 and generator.random() < 0.15
                    else set()
                )
                could = ["unstarted"] + ["unfinished"] * ("unstarted" not in has)
                could += ["x", "y", "time"] * (not has & {"unstarted", "unfinished"})
                seen.append(Seen(recipe, night, number, len(seen), {fault: fault in has for fault in could}))
                fields = checked(x="x" not in has, y="y" not in has)
                fields = NEVER_STARTED if "unstarted" in has else crashed() if "unfinished" in has else fields
                started, config = FIRST + timedelta(days=night, hours=hour), generator.choice("112")
                own = run(night, recipe, started=started, commit=commit(number), config_hash=config, **fields)
                lacks = " ".join(commit(other)[:10] for other in set(range(len(ancestors))) - ancestors[number])
                ancestry = Ancestry(committed=number, depth=len(ancestors[number]), lacks=lacks)
                entry = Entry(format_version=1, run=own, digest=Digest())
                levels = {"time": 20.0 if "time" in has else 10.0}
                summaries[recipe].append(Summary(own, levels, lambda e=entry: e, ancestry if with_ancestry else None))
    return ancestors, seen, summaries


def uncleared(seen, ancestors):
    """The rule itself: each run with a fault, unless that commit afterwards, or a later one, was seen without it."""
    return [
        (bad, fault)
        for bad in seen
        for fault in bad.shown
        if bad.shown[fault]
        and not any(
            good.recipe == bad.recipe
            and good.shown.get(fault) is False
            and (good.time > bad.time if good.commit == bad.commit else bad.commit in ancestors[good.commit])
            for good in seen
        )
    ]


def counted(headline):
    return {words: int(amount) for amount, words in re.findall(r"(\d+) recipes? ([a-z ]+)", headline)}


@pytest.mark.parametrize(("with_ancestry", "with_branches"), [(False, False), (True, False), (True, True)])
def test_any_sequence_of_nights_gives_a_true_headline(with_ancestry, with_branches):
    headlines = set()
    for seed in range(300):
        ancestors, seen, summaries = made_up_nights(random.Random(seed), with_ancestry, with_branches)
        shown, tonight, left = overview(judge_recipes(summaries)), seen[-1].night, uncleared(seen, ancestors)
        cards = [
            (own["recipe"], fault["name"] if fault["kind"] in ("check", "signal") else fault["kind"], own)
            for own in shown["news"]
            for fault in own["faults"]
            if own["kind"] != "ended"
        ]
        assert {card[:2] for card in cards} == {(bad.recipe, fault) for bad, fault in left}, seed
        for recipe, fault, card in cards:
            first_bad, last_good = (int(card[end]["commit"][:4]) for end in ENDS)
            said = {(own.commit, own.shown.get(fault)) for own in seen if own.recipe == recipe}
            between = ancestors[first_bad] - ancestors[last_good] - {first_bad}
            assert {(first_bad, True), (last_good, False)} <= said and last_good in ancestors[first_bad], seed
            assert not any(number in between and was is not None for number, was in said), seed

        broken = {bad.recipe for bad, _ in left}
        absent = set("ab") - {own.recipe for own in seen if own.night == tonight}
        counts, text = counted(shown["headline"]["text"]), shown["headline"]["text"]
        assert counts.get("broke", 0) + counts.get("still broken", 0) == len(broken), seed
        assert counts.get("did not run", 0) == len(absent - broken) and set(shown["absent"]) == absent, seed
        assert text.startswith("Nothing is broken") == (not broken | absent), seed
        if not with_branches:
            known = {(bad.recipe, fault) for bad, fault in left if bad.night < tonight}
            assert counts.get("broke", 0) == len({bad.recipe for bad, f in left if (bad.recipe, f) not in known}), seed
        headlines.update(counts or [text])
    assert headlines >= {"broke", "still broken", "did not run", "Nothing is broken"}
