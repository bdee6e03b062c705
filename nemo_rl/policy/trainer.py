"""One rank of the policy: `forward`, `forward_backward` and `step`. The same code runs over gloo and over NCCL."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
from torch import Tensor

from nemo_rl.checkpointing.adapted import BASE_FINGERPRINT, fingerprinted_weight
from nemo_rl.checkpointing.tensors import Piece
from nemo_rl.config.schema.megatron import MegatronConfig
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.kernels import backend
from nemo_rl.losses.interface import Loss, TokenValues
from nemo_rl.models.table import SCORE_HEAD
from nemo_rl.planning.fp8_training import training_modules
from nemo_rl.planning.memory import Offload
from nemo_rl.policy.layers.fp8 import use_fp8
from nemo_rl.policy.layers.quantised_weight import values_of
from nemo_rl.policy.layers.tokens import IndexerLoss, TokenBatch
from nemo_rl.policy.layers.transformer import Transformer
from nemo_rl.policy.lora.adapters import Adapters
from nemo_rl.policy.lora.optimizer import AdapterOptimizer
from nemo_rl.policy.optim.full import FullOptimizer
from nemo_rl.policy.optim.optimizer import Optimizer
from nemo_rl.policy.pipeline import build_model, run_pipeline, start_megatron
from nemo_rl.policy.shards import QuantisedShard, Shard, bind, bind_quantised
from nemo_rl.policy.spec import PassResult, PolicySpec, Update
from nemo_rl.records.micro_batch import MicroBatch
from nemo_rl.records.sampling import Sampling


class Trainer:
    """torch.distributed must be initialised first."""

    def __init__(self, spec: PolicySpec, device: torch.device, timeout: timedelta) -> None:
        backend.references = set(spec.config.megatron_cfg.reference_kernels)
        start_megatron(spec, device, timeout)
        self._build(spec, device)

    def _build(self, spec: PolicySpec, device: torch.device) -> None:
        """Builds the model and its optimizer in Megatron's current process groups."""
        config = spec.config.megatron_cfg
        self.device, self._spec = device, spec
        is_exact = spec.config.generation.exact and not spec.model.architecture.score_head
        self.model = build_model(spec, device, is_exact)
        lora, weights = spec.model.lora, spec.model.weights_with_mtp(config.mtp_num_layers)
        if lora and self.model.post_process and spec.model.architecture.score_head:
            self.model.score_head.float()
        weights = list(map(spec.model.as_held, weights))
        plain, quantised = bind(self.model, weights), bind_quantised(self.model, weights)
        if in_fp8 := training_modules(spec.config, spec.model):
            use_fp8(self.model, plain, in_fp8)
        self.base: list[Shard | QuantisedShard] = [*plain, *quantised]
        self.adapters = Adapters(self.model, self.base, lora) if lora else None
        head = [shard for shard in plain if shard.weight.name == SCORE_HEAD]
        self.shards = [*self.adapters.shards, *head] if self.adapters else plain  # what a checkpoint holds
        for frozen in quantised:
            frozen.load(spec.held_value(frozen.weight, device, frozen.region))
        constant = [*(p for p in self.model.parameters() if not p.requires_grad), *self.model.buffers()]
        self.optimizer = optimizer = _optimizer_class(spec)(self.model, self.shards, config)
        if lora or spec.keeps_reference or not spec.resumes:
            for shard in optimizer.loading(list(dict.fromkeys([*plain, *self.shards]))):
                shard.data.copy_(spec.initial_value(shard.weight, device, shard.region))
            with optimizer.state_on_device():
                optimizer.restart(0)
        copies_reference = spec.keeps_reference and (not lora or spec.continues_adapter)
        self._reference = {own: own.to("cpu", copy=True) for own in optimizer.weights if copies_reference}
        self._weights = [Offloader([*optimizer.weights, *optimizer.whole_copies]), Offloader(constant, constant=True)]

    def shards_with_memory(self) -> list[Shard | QuantisedShard]:
        """What a refit can take from this rank."""
        return [s for s in (*self.base, *self.shards) if isinstance(s, QuantisedShard) or s.is_kept is not False]

    def forward(self, batches: Sequence[MicroBatch], sampling: Sampling, reference: bool = False) -> PassResult:
        """An earlier run's adapter is a part of the reference model, but a probe adapter is compared with none."""
        adapters, spec = self.adapters, self._spec
        is_base = adapters and (adapters.is_probing or not (spec.continues_adapter and spec.keeps_reference))
        as_reference = adapters.switched_off if adapters and is_base else self._starting_weights
        with torch.no_grad(), as_reference() if reference else contextlib.nullcontext():
            return self._run(batches, sampling, None)

    def evaluate(self, batches: Sequence[MicroBatch], sampling: Sampling, loss: Loss) -> PassResult:
        """Computes a loss and its statistics, without gradients."""
        with torch.no_grad():
            return self._run(batches, sampling, loss)

    def forward_backward(
        self, batches: Sequence[MicroBatch], sampling: Sampling, loss: Loss, is_last: bool = False
    ) -> PassResult:
        """Gradients accumulate until `step`. In the call that `is_last` before it, their reduction can begin."""
        self.optimizer.prepare_backward(is_last)
        return self._run(batches, sampling, loss)

    def step(self, training_step: int, waits: bool = True) -> Update:
        """Updates the weights. Unless it `waits` until they are gathered, see `Optimizer.wait_for_weights`."""
        self.optimizer.reduce_gradients()
        update = self.optimizer.step(training_step)
        if waits:
            self.optimizer.wait_for_weights()
        if self.device.type == "cuda":  # otherwise the optimizer's kernels would be timed as a part of the refit
            torch.cuda.current_stream().synchronize()
        self._release_memory(level=1)
        return update

    def offload(self, offload: Offload, for_refit: bool = False) -> None:
        """Runs between steps. With `for_refit`, the weights stay for one refit. Nothing else may run until `reload`."""
        self.optimizer.wait_for_weights()
        self.optimizer.resident.offload(offload.optimizer)
        for weights in self._weights * offload.weights:
            weights.start_copy() if for_refit else weights.offload()
        self._release_memory(level=0)

    def reload(self) -> None:
        """The optimizer's state is copied back during the passes, which do not need it."""
        for weights in self._weights:
            weights.reload()
        self.optimizer.resident.start_reload()

    def base_fingerprint(self) -> list[Piece]:
        """The row of the base model by which a LoRA checkpoint recognises its base. Only the first rank has it."""
        if not self.adapters or torch.distributed.get_rank():
            return []
        name = fingerprinted_weight(self._spec.model).name
        (row,) = (values_of(s.data, self.model.builder.dtype)[0] for s in self.base if s.weight.name == name)
        return [Piece(BASE_FINGERPRINT, tuple(row.shape), (0,), row.to("cpu", copy=True))]

    def _run(self, batches: Sequence[MicroBatch], sampling: Sampling, loss: Loss | None) -> PassResult:
        trains, scores = torch.is_grad_enabled(), list[tuple[MicroBatch, Tensor, dict[str, Tensor]]]()

        def finish(batch: TokenBatch, hidden: Tensor) -> Tensor | None:
            has_values = self._spec.model.architecture.score_head
            scored = self.model.values(hidden, batch) if has_values else self.model.score(hidden, batch, sampling)
            value, statistics = loss(scored) if loss else (None, {})
            if batch.mesh.tensor.rank == batch.mesh.context.rank == 0:
                outputs = scored.values if isinstance(scored, TokenValues) else scored.logprobs
                numbers = {name: torch.as_tensor(number).detach() for name, number in statistics.items()}
                scores.append((batch.micro_batch, outputs.detach(), numbers))
            return value

        coefficient = self._spec.config.megatron_cfg.indexer_loss_coeff
        indexer_loss = IndexerLoss.of(coefficient, batches, self.device) if trains and coefficient else None
        of_layers = run_pipeline(self.model, batches, finish, not trains, indexer_loss)
        self.optimizer.finish_pass()
        result = PassResult()
        for batch, outputs, numbers in scores:  # only now, so that the host ran ahead of the device through the pass
            result.add(PassResult(batch.split(outputs.cpu().numpy()), {name: float(n) for name, n in numbers.items()}))
        result.statistics |= {name: value.item() for name, value in of_layers.items()}
        self._release_memory(level=2 if trains else 1)
        return result

    @contextlib.contextmanager
    def _starting_weights(self) -> Iterator[None]:
        """Swaps the current weights with the reference model's, which are kept on the host."""

        def swap() -> None:
            for weights, stored in self._reference.items():
                self._reference[weights] = weights.to("cpu", copy=True)
                weights.copy_(stored)

        self.optimizer.wait_for_weights()
        swap()
        try:
            yield
        finally:  # a run that fails here still saves the current weights
            swap()

    def _release_memory(self, level: int) -> None:
        if self.device.type == "cuda" and self._spec.config.megatron_cfg.empty_unused_memory_level >= level:
            torch.cuda.empty_cache()


def _optimizer_class(spec: PolicySpec) -> Callable[[Transformer, Sequence[Shard], MegatronConfig], Optimizer]:
    if spec.layout.fsdp:
        from nemo_rl.policy.optim.fsdp import FsdpOptimizer  # torch's FSDP is slow to import

        return FsdpOptimizer
    return AdapterOptimizer if spec.model.lora else FullOptimizer
