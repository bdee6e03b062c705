"""Starting Megatron, building a rank's pipeline stage, and running the schedule over it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.data.assembly import assemble
from nemo_rl.planning.policy import PolicyLayout
from nemo_rl.policy.compat.cpu import run_megatron_on_cpu
from nemo_rl.policy.compat.pipeline import KnownShapes, ModelChunk
from nemo_rl.policy.layers.decoder import LayerBuilder
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.tokens import IndexerLoss, TokenBatch
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.spec import REPLAY_COUNTS, PolicySpec
from nemo_rl.records.micro_batch import MicroBatch

_Finish = Callable[[TokenBatch, Tensor], Tensor | None]  # from the last stage's hidden states to the loss, if any


def build_model(spec: PolicySpec, device: torch.device, is_exact: bool = False) -> Transformer:
    """This rank's stage, in Megatron's current process groups. Its weights have no values yet."""
    config, mesh = spec.config, Mesh.from_megatron()
    dtype = getattr(torch, config.precision)
    builder = LayerBuilder(spec.model.architecture, config.megatron_cfg, mesh, dtype, device, spec.model)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    if is_exact:
        from nemo_rl.policy.exact.transformer import ExactTransformer  # which imports vLLM

        return ExactTransformer(builder, spec.layout, stage, config.logprob_chunk_size)
    return Transformer(builder, spec.layout, stage, config.logprob_chunk_size)


def run_pipeline(
    model: Transformer,
    batches: Sequence[MicroBatch],
    finish: _Finish,
    forward_only: bool,
    indexer_loss: IndexerLoss | None = None,
) -> dict[str, Tensor]:
    """Runs Megatron's pipeline schedule. Returns the sums of the layers' statistics on this rank."""
    builder, layout, statistics = model.builder, model.layout, dict[str, Tensor]()
    batches = _in_order(batches, layout)

    def loss_func(batch: TokenBatch, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
        loss = finish(batch, hidden)
        return hidden.new_zeros(()) if loss is None else loss, torch.tensor(0, dtype=torch.int), None

    def forward_step(queue: Iterator[int], chunk: ModelChunk) -> tuple[Tensor, Any]:
        index = next(queue)
        batch = TokenBatch(batches[index], builder.model.rope, builder.mesh, builder.device, indexer_loss)
        hidden = model(batch, chunk.input, chunk.index, is_last_micro_batch=index == len(batches) - 1)
        for counts in batch.replay_counts.values():
            batch.count(dict(zip(REPLAY_COUNTS, counts, strict=True)))
        statistics.update({name: value + statistics.get(name, 0) for name, value in batch.statistics.items()})
        return hidden, partial(loss_func, batch)

    config = _schedule_config(model)
    shards, hidden_size = layout.context * layout.tensor, builder.model.hidden_size
    # Hyper-connections widen the hidden states in the first layer, and narrow them again in the last.
    widths = [
        hidden_size * (builder.model.streams if 0 < chunk.start < builder.model.num_layers else 1)
        for chunk in layout.chunks
    ]
    get_forward_backward_func(len(layout.stages), config.virtual_pipeline_model_parallel_size)(
        forward_step_func=forward_step,
        data_iterator=[iter(range(len(batches))) for _ in range(layout.virtual)],
        model=[ModelChunk(config, index) for index in range(layout.virtual)],
        num_microbatches=len(batches),
        seq_length=len(batches[0].tokens),
        micro_batch_size=1,
        forward_only=forward_only,
        p2p_communicator=KnownShapes(
            model.pg_collection.pp, config, [len(batch.tokens) // shards for batch in batches], widths
        ),
        pg_collection=model.pg_collection,
    )
    return statistics


def _in_order(batches: Sequence[MicroBatch], layout: PolicyLayout) -> list[MicroBatch]:
    """The longest comes last, as its backward pass hides the gradients' reduction.

    The interleaved schedule takes micro-batches in groups of one for each stage, which empty ones fill up.
    """
    missing = -len(batches) % len(layout.stages) if layout.virtual > 1 else 0
    empty = [assemble([], {}, list(batches[0].columns), layout.token_multiple, False) for _ in range(missing)]
    return empty + sorted(batches, key=lambda batch: len(batch.tokens))


def _schedule_config(model: Transformer) -> Any:
    """Only the schedule knows of chunks. Batched transfers would mix up the two directions between two stages."""
    config, layout = copy.copy(model.config), model.layout
    config.batch_p2p_sync = False  # a workaround for an old torch, which makes the host wait at every transfer
    if layout.virtual > 1:
        config.virtual_pipeline_model_parallel_size = layout.virtual
        config.microbatch_group_size_per_vp_stage = len(layout.stages)
        config.batch_p2p_comm, config.overlap_p2p_comm = False, model.builder.config.overlap_p2p_comm
    return config


def start_megatron(spec: PolicySpec, device: torch.device, timeout: timedelta) -> None:
    if device.type == "cpu":
        run_megatron_on_cpu()
    layout = spec.layout
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        layout.tensor,
        len(layout.stages),
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=layout.expert_tensor,
        distributed_timeout_minutes=timeout.total_seconds() / 60,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(spec.seed)
