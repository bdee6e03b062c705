"""A policy rank as a worker: the trainer, its checkpoints, and its side of a refit.

The driver imports this module to name the methods that it calls, so Megatron is imported only once a worker starts.
"""

import asyncio
import os
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.checkpointing.tensors import RankFile
from nemo_rl.data.packing import DataParallelShard
from nemo_rl.distributed.allocator import use_expandable_segments
from nemo_rl.distributed.determinism import make_deterministic
from nemo_rl.distributed.process_group import Membership, join_process_group
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.losses.interface import Loss
from nemo_rl.planning.fp8 import fp8_modules
from nemo_rl.planning.memory import Offload
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.flops import FlopCounter
from nemo_rl.policy.spec import PassResult, PolicySpec, Update
from nemo_rl.records.sampling import Sampling
from nemo_rl.refit.plan import ShardIndex
from nemo_rl.refit.source import WeightSource
from nemo_rl.refit.weight_sets import WeightSet


class PolicyWorker(WeightSource):
    def __init__(self, member: Membership, spec: PolicySpec) -> None:
        if not member.on_gpu:  # Megatron would import torch's compiler, which takes seconds and is not used
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
        import_megatron()
        from nemo_rl.policy.trainer import Trainer

        if spec.config.megatron_cfg.deterministic_mode:
            make_deterministic()
        if member.on_gpu:
            use_expandable_segments()
        super().__init__(member, join_process_group(member))
        self._spec = spec
        self._trainer = Trainer(spec, self.device, member.timeout)
        self._flops = FlopCounter(spec.model)
        self._shards = {shard.weight.name: shard for shard in self._trainer.shards_with_memory()}
        # An MTP layer that only drafts takes no memory here: it is read as a refit asks for it.
        untrained = () if spec.config.megatron_cfg.mtp_num_layers else spec.weight_sets.get(WeightSet.DRAFT, ())
        self._draft_only = {weight.name: weight for weight in untrained[member.rank :: member.ranks]}

    def before_call(self, method: str) -> None:
        """`step` leaves the weights on their way. Only a pass may start before they are whole."""
        if method not in ("forward", "evaluate", "forward_backward"):
            self._trainer.optimizer.wait_for_weights()

    def forward(self, data: DataParallelShard, sampling: Sampling, reference: bool) -> PassResult:
        return self._trainer.forward(data.micro_batches(), sampling, reference)

    def forward_rounding(
        self, data: DataParallelShard, sampling: Sampling, as_engine: bool, powers_of_two: bool, activations: bool
    ) -> PassResult:
        """A pass that rounds to FP8 just what the engine does, or else nothing, whatever training rounds."""
        from nemo_rl.policy.layers.fp8 import rounding_as_engine
        from nemo_rl.policy.shards import Shard

        trainer = self._trainer
        modules = fp8_modules(self._spec.config.generation, self._spec.model) if as_engine else frozenset()
        plain = [shard for shard in trainer.base if isinstance(shard, Shard)]
        with rounding_as_engine(trainer.model, plain, modules, powers_of_two, activations):
            return trainer.forward(data.micro_batches(), sampling)

    def evaluate(self, data: DataParallelShard, sampling: Sampling, loss: Loss) -> PassResult:
        return PassResult(statistics=self._trainer.evaluate(data.micro_batches(), sampling, loss).statistics)

    def forward_backward(
        self, data: DataParallelShard, sampling: Sampling, loss: Loss, is_last: bool = True
    ) -> PassResult:
        result = self._trainer.forward_backward(batches := data.micro_batches(), sampling, loss, is_last)
        layout = self._spec.layout
        flops = sum(map(self._flops.count, batches)) * layout.data / layout.ranks  # the ranks' statistics are summed
        return PassResult(statistics=result.statistics | {"flops": flops})

    def step(self, training_step: int) -> Update:
        return self._trainer.step(training_step, waits=False)

    def offload(self, offload: Offload, for_refit: bool) -> None:
        self._trainer.offload(offload, for_refit)

    def reload(self) -> None:
        self._trainer.reload()

    def start_trace(self) -> None:
        self._profiler = torch.profiler.profile(record_shapes=True)
        self._profiler.start()

    def finish_trace(self, folder: Path) -> None:
        self._profiler.stop()
        folder.mkdir(exist_ok=True)
        self._profiler.export_chrome_trace(str(folder / f"rank{self.member.rank}.json.gz"))

    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.member.on_gpu else "CPU"

    def is_on_hopper(self) -> bool:
        return self.member.on_gpu and torch.cuda.get_device_capability()[0] == 9

    def shard_indices(self) -> dict[str, ShardIndex]:
        whole = dict.fromkeys(self._draft_only, ShardIndex(0, 1))
        return {name: shard.part for name, shard in self._shards.items()} | whole

    def tensor(self, name: str) -> Tensor | QuantisedMatrix:
        if name in self._draft_only:
            return self._spec.held_value(self._draft_only[name], self.device)
        shard, adapters = self._shards[name], self._trainer.adapters
        return adapters.merged(shard) if adapters else shard.data

    def set_probe(self, kind: str | None, strength: float) -> None:
        assert self._trainer.adapters
        self._trainer.adapters.set_probe(kind, strength)

    def start_save(self, folder: Path, with_optimizer: bool) -> int:
        """The state may change once this returns. The result is the number of updates so far."""
        from nemo_rl.policy.checkpoint import start_save

        self._saving = start_save(self._trainer, self._spec, folder, with_optimizer)
        return self._trainer.optimizer.updates

    async def finish_save(self) -> list[RankFile]:
        return await asyncio.wrap_future(self._saving)

    def load(self, folder: Path, updates: int, with_optimizer: bool) -> None:
        from nemo_rl.policy.checkpoint import restore

        restore(self._trainer, self._spec, folder, updates, with_optimizer)
