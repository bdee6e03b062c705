"""How the policy is laid out, and the rules that a layout must keep."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain

from nemo_rl.config.megatron_conflicts import router_problems
from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.models.architecture import Architecture, GroupedAttention
from nemo_rl.planning.context import context_problems
from nemo_rl.planning.fsdp import fsdp_problems
from nemo_rl.planning.interleaving import chunk_sizes, interleaving_problems, ranges_of

_PREFIX = "policy.megatron_cfg."
TENSOR, PIPELINE, CONTEXT, EXPERT, EXPERT_TENSOR = (
    f"{_PREFIX}{axis}_parallel_size"
    for axis in ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")
)
AXIS_KEYS = {"TP": TENSOR, "PP": PIPELINE, "CP": CONTEXT, "EP": EXPERT, "ETP": EXPERT_TENSOR}
FIRST, LAST = (f"{_PREFIX}num_layers_in_{end}_pipeline_stage" for end in ("first", "last"))


@dataclass(frozen=True)
class PolicyLayout:
    """Ranks count through tensor, context, data and pipeline, in that order, so tensor ranks are neighbours."""

    ranks: int
    tensor: int
    context: int
    expert: int
    expert_tensor: int
    chunks: tuple[range, ...]  # runs of layers, in the model's order, which are dealt to the pipeline stages in turn
    virtual: int = 1  # the chunks of a stage
    fsdp: bool = False

    @cached_property
    def stages(self) -> tuple[Sequence[int], ...]:
        """The layers of each pipeline stage."""
        count = len(self.chunks) // self.virtual
        return self.chunks if self.virtual == 1 else tuple(tuple(chain(*self.chunks[s::count])) for s in range(count))

    @property
    def data(self) -> int:
        return self.ranks // (self.tensor * self.context * len(self.stages))

    @property
    def axes(self) -> dict[str, int]:
        dense = {"TP": self.tensor, "PP": len(self.stages), "CP": self.context, "DP": self.data}
        return dense | {"EP": self.expert, "ETP": self.expert_tensor}

    def summary(self) -> str:
        axes = " x ".join(f"{name} {size}" for name, size in self.axes.items() if size > 1) or "one rank"
        return axes + f", {self.virtual} chunks a stage" * (self.virtual > 1) + ", FSDP" * self.fsdp

    def data_rank(self, rank: int) -> int:
        return rank // (self.tensor * self.context) % self.data

    @property
    def token_multiple(self) -> int:
        """Each context rank takes two runs of a micro-batch's rows, and divides them among its tensor ranks."""
        return self.tensor * (2 * self.context if self.context > 1 else 1)


def policy_layout(config: MegatronConfig, model: Architecture, ranks: int) -> PolicyLayout:
    sizes = chunk_sizes(config, _split(model.num_layers, *_stage_keys(config)))
    assert sizes, "policy_problems refuses this layout"
    has_replicas = ranks > config.tensor_model_parallel_size
    return PolicyLayout(
        ranks,
        config.tensor_model_parallel_size,
        config.context_parallel_size,
        config.expert_model_parallel_size,
        config.expert_tensor_parallel_size if model.experts else 1,
        ranges_of(sizes),
        len(sizes) // config.pipeline_model_parallel_size,
        config.distributed_data_parallel_config.use_custom_fsdp and has_replicas,
    )


def policy_problems(
    config: MegatronConfig, model: Architecture | None, ranks: int, gpus_per_node: int
) -> Iterator[Problem]:
    """Without a model, only the problems that do not depend on it."""
    yield from _rank_problems(config, model, ranks, gpus_per_node)
    yield from fsdp_problems(config, model)
    if model is None:
        return
    yield from router_problems(config) if model.experts else ()
    yield from _size_problems(config, model)
    yield from _stage_problems(config, model)
    mtp, scale = f"{_PREFIX}mtp_num_layers", f"{_PREFIX}mtp_loss_scaling_factor"
    off = ({mtp: 0, scale: 0},)
    if config.mtp_num_layers > model.mtp_layers:
        yield Problem(mtp, "The model has no multi-token prediction layer.", "Set it to 0.", fixes=off)
    elif config.mtp_num_layers and model.tied_head:
        yield Problem(mtp, "An MTP layer cannot be trained with a tied head.", "Set it to 0.", fixes=off)
    elif bool(config.mtp_num_layers) != bool(config.mtp_loss_scaling_factor):
        cause = "Training the MTP layer takes both the layer and a weight for its loss."
        fix = {mtp: 1, scale: config.mtp_loss_scaling_factor or 0.1}
        yield Problem(scale, cause, f"Set {mtp} to 1 and {scale} to 0.1, say, or both to 0.", (mtp,), (fix,))


def _rank_problems(
    config: MegatronConfig, model: Architecture | None, ranks: int, gpus_per_node: int
) -> Iterator[Problem]:
    tensor, pipeline = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    context = config.context_parallel_size
    expert, expert_tensor = config.expert_model_parallel_size, config.expert_tensor_parallel_size
    grow = "Change the sizes, or " + ("the cluster." if gpus_per_node else "cluster.cpu_ranks.")
    cluster = ("cluster.num_nodes", "cluster.gpus_per_node") if gpus_per_node else ("cluster.cpu_ranks",)
    if ranks % (tensor * pipeline * context):
        cause = f"TP {tensor} x PP {pipeline} x CP {context} does not divide the policy's {ranks} ranks."
        key = TENSOR if tensor > 1 else PIPELINE if pipeline > 1 else CONTEXT
        yield Problem(key, cause, grow, (CONTEXT, PIPELINE, *cluster))
    if (model is None or model.experts) and expert * expert_tensor > 1 and ranks % (expert * expert_tensor * pipeline):
        cause = f"EP {expert} x ETP {expert_tensor} x PP {pipeline} does not divide the policy's {ranks} ranks."
        yield Problem(EXPERT if expert > 1 else EXPERT_TENSOR, cause, grow, (EXPERT_TENSOR, PIPELINE, *cluster))
    if ranks > gpus_per_node > 0 and gpus_per_node % tensor:
        cause = f"Tensor parallelism must stay within a node of {gpus_per_node} GPUs."
        yield Problem(TENSOR, cause, f"Use a divisor of {gpus_per_node}.", cluster)
    if config.moe_enable_deepep and (not gpus_per_node or expert_tensor > 1):
        yield Problem(f"{_PREFIX}moe_enable_deepep", "DeepEP needs GPUs, and whole experts on each.", "Turn it off.")
    if expert > 1 and model and not model.experts:
        yield Problem(EXPERT, "The model has no experts.", "Set it to 1.")


def _size_problems(config: MegatronConfig, model: Architecture) -> Iterator[Problem]:
    by_tensor = {"attention heads": model.attention.heads, "vocabulary entries": model.vocab_size}
    if isinstance(attention := model.attention, GroupedAttention):
        if config.tensor_model_parallel_size % attention.kv_heads:
            by_tensor["key-value heads"] = attention.kv_heads
        else:  # several ranks share one
            by_tensor["key-value units"] = attention.kv_heads * attention.head_dim
    if recurrent := model.linear_attention:
        by_tensor[f"key heads in {recurrent.name}"] = recurrent.key_heads
    yield from context_problems(config, model)
    if any(model.experts_in(layer) is None for layer in range(model.num_layers)):
        by_tensor["MLP units"] = model.mlp_size
    axes = [(TENSOR, config.tensor_model_parallel_size, by_tensor)]
    if model.experts:
        by_tensor |= {"shared expert's units": model.experts.shared_size} if model.experts.shared_size else {}
        by_part = {"units of an expert": model.experts.size}
        by_part |= {"hidden units": model.hidden_size} if model.experts.clamped else {}
        axes.append((EXPERT, config.expert_model_parallel_size, {"experts": model.experts.count}))
        axes.append((EXPERT_TENSOR, config.expert_tensor_parallel_size, by_part))
    for key, parts, sizes in axes:
        if uneven := [f"{size} {name}" for name, size in sizes.items() if size % parts]:
            common = math.gcd(*sizes.values())
            valid = next(n for n in range(min(parts, common), 0, -1) if common % n == 0)
            cause = f"It does not divide the model's {' or '.join(uneven)}."
            yield Problem(key, cause, f"The next size that does is {valid}.", fixes=({key: valid},))


def _stage_keys(config: MegatronConfig) -> tuple[int, int | None, int | None]:
    first, last = config.num_layers_in_first_pipeline_stage, config.num_layers_in_last_pipeline_stage
    return config.pipeline_model_parallel_size, first, last


def _split(layers: int, stages: int, first: int | None, last: int | None) -> list[int] | None:
    if stages > layers:
        return None
    sizes = [first, *[None] * (stages - 2), last] if stages > 1 else [None]
    rest, open_stages = layers - sum(size or 0 for size in sizes), sizes.count(None)
    if (rest % open_stages or rest < open_stages) if open_stages else rest:
        return None
    return [size or rest // open_stages for size in sizes]


def _stage_problems(config: MegatronConfig, model: Architecture) -> Iterator[Problem]:
    count, first, last = _stage_keys(config)
    key = FIRST if first else LAST if last else PIPELINE
    stages = ranges_of((sizes := _split(model.num_layers, count, first, last)) or ())
    if config.pipeline_model_parallel_layout is not None or (config.virtual_pipeline_model_parallel_size or 1) > 1:
        yield from interleaving_problems(config, model, chunk_sizes(config, sizes))
    elif count == 1 and (first or last):
        fixes = ({FIRST: None, LAST: None},)
        yield Problem(key, "There is only one stage.", f"Remove it, or raise {PIPELINE}.", (PIPELINE,), fixes)
    elif not stages:
        cause = f"{model.num_layers} layers do not divide into {count} stages in this way."
        yield _with_nearest_split(key, cause, model, config)
    elif model.indexer and (unindexed := [stage for stage in stages if not model.can_start_stage(stage.start)]):
        stage, start = stages.index(unindexed[0]), unindexed[0].start
        owner = max(layer for layer in model.indexer.layers if layer < start)
        cause = (
            f"Stage {stage} would start at layer {start}, which reuses layer {owner}'s sparse-attention index.\n"
            "  Stages must start on a layer that has an indexer."
        )
        yield _with_nearest_split(key, cause, model, config)


def valid_splits(model: Architecture, count: int) -> list[list[int]]:
    """The layers of each stage, for every split that the two keys can express."""
    layers, inner = model.num_layers, count - 2
    if count == 1:
        return [[layers]]
    splits = (
        [first, *[middle] * inner, layers - first - middle * inner]
        for middle in range(1, layers // inner + 1 if inner else 2)
        for first in range(1, layers - middle * inner)
    )
    return [sizes for sizes in splits if all(map(model.can_start_stage, accumulate(sizes[:-1])))]


def split_keys(sizes: list[int]) -> dict[str, int | None]:
    is_even = len(set(sizes)) == 1
    return {FIRST: None if is_even else sizes[0], LAST: None if is_even else sizes[-1]}


def _with_nearest_split(key: str, cause: str, model: Architecture, config: MegatronConfig) -> Problem:
    count, first, last = _stage_keys(config)
    if not (valid := valid_splits(model, count)):
        fixes = tuple(
            {PIPELINE: fewer} | split_keys(min(splits, key=max))
            for fewer in range(min(count, model.num_layers), 0, -1)
            if count % fewer == 0 and (splits := valid_splits(model, fewer))
        )
        return Problem(key, cause, f"No split into {count} stages is valid: lower {PIPELINE}.", (PIPELINE,), fixes)
    even = model.num_layers / count
    best = min(valid, key=lambda sizes: (abs(sizes[0] - (first or even)) + abs(sizes[-1] - (last or even)), max(sizes)))
    remedy = f"The nearest valid split is {', '.join(map(str, best))}: set {FIRST}={best[0]} and {LAST}={best[-1]}."
    return Problem(key, cause, remedy, (PIPELINE, FIRST, LAST), (split_keys(best),))
