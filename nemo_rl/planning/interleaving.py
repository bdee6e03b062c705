"""Interleaved pipelines: a stage holds several chunks of layers, and a micro-batch goes round once for each."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.layout import LayoutConfig
from nemo_rl.models.architecture import Architecture

_PREFIX = "policy.megatron_cfg."
VIRTUAL, LAYOUT = f"{_PREFIX}virtual_pipeline_model_parallel_size", f"{_PREFIX}pipeline_model_parallel_layout"
NOT_INTERLEAVED = {VIRTUAL: None, LAYOUT: None}
_MOST_SYMBOLS = 10_000


def parse_layout(text: str) -> list[int] | None:
    """The number of layers in each chunk, from Megatron's notation. None if it is not valid."""
    text = text.replace(",", "").replace(" ", "")
    for repeated in (r"([Etm|L])\*(\d{1,4})", r"\(([^()]*)\)\*(\d{1,4})"):
        text = re.sub(repeated, lambda found: found[1] * int(found[2]), text)[:_MOST_SYMBOLS]
    return [chunk.count("t") for chunk in text.split("|")] if re.fullmatch(r"E[t|]*m?L", text) else None


def format_layout(sizes: Sequence[int]) -> str:
    first, *middle, last = (f"t*{size}" if size > 1 else "t" * size for size in sizes)
    runs = ((chunk, len(list(same))) for chunk, same in groupby(middle))
    return f"E{first}|" + "".join(f"({chunk}|)*{n}" if n > 1 else f"{chunk}|" for chunk, n in runs) + f"{last}L"


def ranges_of(sizes: Sequence[int]) -> tuple[range, ...]:
    return tuple(range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))


def chunk_sizes(config: LayoutConfig, stage_sizes: list[int] | None) -> list[int] | None:
    """`stage_sizes` follow from the keys that size the stages. Without a layout, each is cut into equal chunks."""
    if config.pipeline_model_parallel_layout is not None:
        return parse_layout(config.pipeline_model_parallel_layout)
    virtual = config.virtual_pipeline_model_parallel_size or 1
    if stage_sizes is None or any(size % virtual for size in stage_sizes):
        return None
    return [size // virtual for size in stage_sizes] * virtual


def balanced_chunks(model: Architecture, count: int) -> list[int] | None:
    """Chunks as even as the indexers allow. If there are too few places to cut, the first and last have no layers."""
    layers = model.num_layers
    starts = list(filter(model.can_start_stage, range(1, layers)))
    if (missing := max(0, count - 1 - len(starts))) > 2:
        return None
    cuts: list[int] = []
    for left in reversed(range(count - 1 - missing)):
        done = cuts[-1] if cuts else 0
        ideal = done + (layers - done) / (left + 2)
        cuts.append(min((s for s in starts[: len(starts) - left] if s > done), key=lambda start: abs(start - ideal)))
    sizes = [stop - start for start, stop in pairwise([0, *cuts, layers])]
    return [0] * (missing > 1) + sizes + [0] * (missing > 0)


def interleaving_problems(config: LayoutConfig, model: Architecture, sizes: list[int] | None) -> Iterator[Problem]:
    """For a config that has either key. `sizes` is what `chunk_sizes` made of it."""
    stages, virtual = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
    key = VIRTUAL if config.pipeline_model_parallel_layout is None else LAYOUT
    ends = {f"{_PREFIX}num_layers_in_{end}_pipeline_stage": None for end in ("first", "last")}
    involves = (f"{_PREFIX}pipeline_model_parallel_size", VIRTUAL, *ends)
    if stages == 1:
        yield Problem(
            key, "There is only one stage.", f"Remove it, or raise {involves[0]}.", involves, (NOT_INTERLEAVED,)
        )
    elif cause := _fault(config, model, sizes):
        count = stages * (virtual or max(1, len(sizes or ()) // stages))
        if ((valid := balanced_chunks(model, count)) and count > stages) or (valid and all(valid)):
            fix = ends | {LAYOUT: format_layout(valid)}
            yield Problem(key, cause, f"This is valid: set {LAYOUT}='{fix[LAYOUT]}'.", involves, (fix,))
        else:
            remedy = f"No split into {count} chunks is valid: use fewer."
            yield Problem(key, cause, remedy, involves, (NOT_INTERLEAVED,))


def _fault(config: LayoutConfig, model: Architecture, sizes: list[int] | None) -> str | None:
    stages, virtual = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
    has_layout = config.pipeline_model_parallel_layout is not None
    if sizes is None and has_layout:
        return "A layout is E, then t for each layer with | between chunks, then mL or L. `x*3` and `(x)*3` repeat."
    if sizes is None:
        return f"{model.num_layers} layers do not divide into {stages} stages of {virtual} equal chunks in this way."
    if has_layout and (config.num_layers_in_first_pipeline_stage or config.num_layers_in_last_pipeline_stage):
        return "The layout sizes every stage, so the first and last cannot be sized too."
    if sum(sizes) != model.num_layers:
        return f"It has {sum(sizes)} layers, and the model has {model.num_layers}."
    if len(sizes) % stages or len(sizes) != stages * (virtual or len(sizes) // stages):
        return f"It has {len(sizes)} chunks, and {stages} stages need {virtual or 'the same number'} each."
    if not all(sizes[1:-1] if len(sizes) > stages else sizes):
        return "Every stage needs a layer, and so does every chunk but the first and the last."
    starts = (chunk.start for chunk in ranges_of(sizes) if chunk)
    if start := next((start for start in starts if not model.can_start_stage(start)), None):
        return (
            f"A chunk would start at layer {start}, which reuses an earlier layer's sparse-attention index.\n"
            "  Chunks must start on a layer that has an indexer."
        )
    return None


def in_flight(chunks: Sequence[range], stages: int, stage: int, micro_batches: int) -> float:
    """The most activations that a stage keeps at once, counted in micro-batches through all of its layers."""
    own = [len(chunk) for chunk in chunks[stage::stages]]
    if len(own) == 1:
        return min(micro_batches, stages - stage)
    # Megatron's schedule takes groups of `stages` micro-batches through each chunk in turn. It repeats after three.
    groups = min(3, -(-micro_batches // stages))
    forward, backward = ([size for size in order for _ in range(stages)] * groups for order in (own, own[::-1]))
    ahead = min(len(forward), 2 * (stages - stage - 1) + (len(own) - 1) * stages + 1)
    kept = (sum(forward[: ahead + done]) - sum(backward[:done]) for done in range(len(forward) - ahead + 1))
    return max(kept) / sum(own)
