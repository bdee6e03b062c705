"""One rank of a frozen reward model. It has a process of its own, so it scores while the policy trains."""

import os
from dataclasses import replace

import torch
from torch import Tensor

from nemo_rl.data.packing import DataParallelShard
from nemo_rl.distributed.actor import Worker
from nemo_rl.distributed.determinism import make_deterministic
from nemo_rl.distributed.process_group import Membership, join_process_group
from nemo_rl.kernels import backend
from nemo_rl.models.table import SCORE_HEAD, Role
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.spec import PolicySpec


class RewardWorker(Worker):
    def __init__(self, member: Membership, spec: PolicySpec, in_process: bool) -> None:
        """`in_process`, it is in the process group of one rank that the policy or the weight reader has formed."""
        if not member.on_gpu:  # Megatron would import torch's compiler, which takes seconds and is not used
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
        import_megatron()
        from nemo_rl.policy.compat.parallel_state import current_groups, using_groups
        from nemo_rl.policy.pipeline import build_model, start_megatron
        from nemo_rl.policy.shards import bind

        if spec.config.megatron_cfg.deterministic_mode:
            make_deterministic()
        backend.references = set(spec.config.megatron_cfg.reference_kernels)
        device = torch.device("cpu") if in_process else join_process_group(member)
        with using_groups(None):
            start_megatron(spec, device, member.timeout)
            self._groups = current_groups()
            self._model = build_model(spec, device)
        if self._model.post_process:  # an adapter's run trains it in float32
            self._model.score_head.float()
        weights = [replace(w, role=Role.FROZEN, float32=w.float32 or w.name == SCORE_HEAD) for w in spec.model.weights]
        for shard in bind(self._model, weights):
            shard.data.copy_(spec.initial_value(shard.weight, device, shard.region))

    def score(self, data: DataParallelShard) -> dict[int, float]:
        """The score of each sample, by its index. Only ranks of the last stage have any."""
        from nemo_rl.policy.compat.parallel_state import using_groups
        from nemo_rl.policy.layers.tokens import TokenBatch
        from nemo_rl.policy.pipeline import run_pipeline

        scores: list[tuple[tuple[int, ...], Tensor]] = []

        def finish(batch: TokenBatch, hidden: Tensor) -> None:
            scores.append((batch.micro_batch.samples, self._model.values(hidden, batch).values))

        with torch.no_grad(), using_groups(self._groups):
            run_pipeline(self._model, data.micro_batches(), finish, forward_only=True)
        return {index: score for own, values in scores for index, score in zip(own, values.tolist(), strict=True)}
