"""A policy rank as a Ray worker: the trainer, and its side of a refit."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.distributed.host import Worker
from nemo_rl.losses.interface import Loss
from nemo_rl.policy.compat.imports import import_megatron
from nemo_rl.policy.spec import PassResult, PolicySpec, Update
from nemo_rl.records.micro_batch import MicroBatch
from nemo_rl.records.sampling import Sampling
from nemo_rl.refit.routes import Part, Routes
from nemo_rl.refit.sender import Sender
from nemo_rl.refit.transports import SharedBuffer, StoreAddress, device_identity


class PolicyWorker(Worker):
    def __init__(self, spec: PolicySpec, rank: int, address: StoreAddress, on_gpu: bool) -> None:
        self._store = address.connect() if rank else address.serve()
        self._device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        if on_gpu:
            torch.cuda.set_device(self._device)
        timeout = timedelta(seconds=address.timeout_s)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo", store=self._store, rank=rank, world_size=spec.layout.ranks, timeout=timeout
        )
        # NCCL makes its communicator in the first call, which every rank must join; a refit's sends would not do.
        dist.all_reduce(torch.zeros(1, device=self._device))

        import_megatron()
        from nemo_rl.policy.trainer import Trainer

        self._trainer = Trainer(spec, self._device, timeout)
        served = {weight.name for weight in spec.model.weights}
        self._served = [shard for shard in self._trainer.shards if shard.weight.name in served]

    def forward(self, batches: Sequence[MicroBatch], sampling: Sampling, reference: bool) -> PassResult:
        return self._trainer.forward(batches, sampling, reference)

    def forward_backward(self, batches: Sequence[MicroBatch], sampling: Sampling, loss: Loss) -> PassResult:
        return self._trainer.forward_backward(batches, sampling, loss)

    def step(self, training_step: int) -> Update:
        return self._trainer.step(training_step)

    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self._device.type == "cuda" else "CPU"

    def device_identity(self) -> str:
        return device_identity(self._device)

    def holdings(self) -> dict[str, Part]:
        return {shard.weight.name: shard.part for shard in self._served}

    def plan_refit(self, routes: Routes) -> None:
        self._sender = Sender(routes, self._device)

    def share_refit_buffer(self) -> SharedBuffer:
        return self._sender.share_buffer()

    def open_refit_links(self, address: StoreAddress) -> None:
        self._sender.open_links(address)

    def checksums(self) -> dict[str, int]:
        self._tensors: dict[str, Tensor] = {shard.weight.name: shard.data for shard in self._served}
        return self._sender.checksums(self._tensors)

    def stage(self, round_: int) -> None:
        self._sender.stage(round_, self._tensors)

    def transmit(self, round_: int) -> None:
        self._sender.transmit(round_)
