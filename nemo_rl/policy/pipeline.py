"""Starting Megatron, building a rank's pipeline stage, and running the schedule over it."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.policy.compat.cpu import run_megatron_on_cpu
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
    module: Any,
    builder: LayerBuilder,
    batches: Sequence[MicroBatch],
    finish: _Finish,
    forward_only: bool,
    indexer_loss: IndexerLoss | None = None,
) -> dict[str, Tensor]:
    """Runs Megatron's pipeline schedule. Returns the sums of the layers' statistics on this rank."""
    statistics: dict[str, Tensor] = {}

    def loss_func(batch: TokenBatch, hidden: Tensor) -> tuple[Tensor, Tensor, None]:
        loss = finish(batch, hidden)
        return hidden.new_zeros(()) if loss is None else loss, torch.tensor(0, dtype=torch.int), None

    def forward_step(queue: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
        batch = TokenBatch(next(queue), builder.model.rope, builder.mesh, builder.device, indexer_loss)
        hidden = model(batch)
        for counts in batch.replay_counts.values():
            batch.count(dict(zip(REPLAY_COUNTS, counts, strict=True)))
        statistics.update({name: value + statistics.get(name, 0) for name, value in batch.statistics.items()})
        return hidden, partial(loss_func, batch)

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(batches),
        model=[module],
        num_microbatches=len(batches),
        seq_length=len(batches[0].tokens),
        micro_batch_size=1,
        forward_only=forward_only,
    )
    return statistics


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
