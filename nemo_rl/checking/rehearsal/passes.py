"""Spreading a recipe's parallel axes, each at 2, over launches that a laptop can hold."""

from collections.abc import Iterator
from itertools import batched, product, zip_longest
from typing import Any

from nemo_rl.config.critic import in_critics_words
from nemo_rl.config.schema.distillation import DISTILLATION
from nemo_rl.models.architecture import Architecture
from nemo_rl.planning.interleaving import LAYOUT, NOT_INTERLEAVED, balanced_chunks, format_layout
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.policy import AXIS_KEYS, PolicyLayout, split_keys, valid_splits

RANKS = "cluster.cpu_ranks"


def launch_keys(
    plan: Plan, model: Architecture, others: list[Architecture], one_rank: bool = False
) -> Iterator[dict[str, Any]]:
    """Each launch's keys: the layouts of the tiny policy and the other models, on the most ranks that any needs."""
    layouts = [
        plan.policy,
        *(teacher.layout for teacher in plan.teachers),
        *([plan.critic.layout] if plan.critic else []),
    ]
    for all_axes in [[()] * len(layouts)] * 2 if one_rank else zip_longest(*map(passes, layouts), fillvalue=()):
        keys, *of_others = (
            layout_keys(axes, tiny, is_uneven=len(set(map(len, layout.stages))) > 1, interleaves=layout.virtual > 1)
            for axes, tiny, layout in zip(all_axes, [model, *others], layouts, strict=True)
        )
        if plan.critic:
            keys[RANKS] = max(keys[RANKS], (layout := of_others.pop()).pop(RANKS))
            keys |= {in_critics_words(key): value for key, value in layout.items()}
        for planned, layout in zip(plan.teachers, of_others, strict=True):
            keys[RANKS] = max(keys[RANKS], layout.pop(RANKS))
            for name, (key, value) in product(planned.teacher.environments, layout.items()):
                keys[f"{DISTILLATION}.teacher_overrides.{name}.{key.rpartition('.')[2]}"] = value
        yield keys


def passes(layout: PolicyLayout) -> list[tuple[str, ...]]:
    """The axes of each launch, on 4 ranks at most. There are at least two, since the second resumes the first."""
    used = [name for name, size in layout.axes.items() if size > 1]
    of_experts = [name for name in used if name in ("EP", "ETP")]
    waiting, launches = list(of_experts), []
    for dense in batched([name for name in used if name not in of_experts], 2):
        room = sum(name != "PP" for name in dense)  # experts fold over a stage's ranks
        folded = list(dict.fromkeys([*waiting, *of_experts]))[:room]
        waiting = [name for name in waiting if name not in folded]
        launches.append((*dense, *folded))
    launches += [("DP", name) for name in waiting]
    return [*launches, (), ()][: max(2, len(launches))]


def layout_keys(
    axes: tuple[str, ...], model: Architecture, is_uneven: bool, interleaves: bool = False
) -> dict[str, Any]:
    """The keys for these axes. Stages are uneven if the recipe's are, where the miniature's layers allow it."""
    splits = valid_splits(model, 2 if "PP" in axes else 1)
    split = min(splits, key=lambda sizes: ((len(set(sizes)) > 1) != is_uneven, max(sizes)))
    ranks = 2 ** sum(name not in ("EP", "ETP") for name in axes)
    keys: dict[str, Any] = {key: 1 + (name in axes) for name, key in AXIS_KEYS.items()} | {RANKS: ranks}
    if interleaves and "PP" in axes:
        chunks = balanced_chunks(model, 4)
        assert chunks, "two stages are valid, and the first and last chunk may be empty"
        return keys | split_keys([0]) | NOT_INTERLEAVED | {LAYOUT: format_layout(chunks)}
    return keys | split_keys(split) | NOT_INTERLEAVED
