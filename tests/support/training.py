"""What the ranks of a test run, and how their parts are put together again."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from nemo_rl.planning.memory import Offload
from nemo_rl.planning.parameters import Stage
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.group import packing_of
from nemo_rl.policy.spec import PassResult
from nemo_rl.policy.trainer import Trainer
from nemo_rl.records.sampling import Sampling
from nemo_rl.runtime.specs import policy_spec
from tests.support.models import random_samples, with_routes
from tests.support.packing import pack
from tests.support.ranks import TIMEOUT
from tests.support.recipes import megatron, tiny

# A rate that moves the weights, and an epsilon under which Adam does not magnify rounding in tiny gradients.
LEARNING = [
    *megatron(**{"optimizer.lr": 1e-2, "optimizer.adam_eps": 1e-3, "optimizer.weight_decay": 0.1}),
    *megatron(freeze_moe_router="false"),
    "policy.max_grad_norm=0.5",
    "policy.sequence_packing.train_mb_tokens=64",
]
SAMPLING = Sampling(temperature=0.7)


@dataclass(frozen=True)
class WeightedLoss:
    tokens: int

    def __call__(self, targets):
        loss = (targets.logprobs * targets.columns["weight"]).sum() / self.tokens
        if targets.mtp_logprobs is not None:
            loss = loss - 0.3 * targets.mtp_logprobs.sum() / self.tokens
        return loss, {"loss": loss.detach()}


class Rank:
    def __init__(self, device, overrides, make_plan=make_plan):
        self.config = config = tiny(*LEARNING, f"cluster.cpu_ranks={dist.get_world_size()}", *overrides)
        self.spec = replace(policy_spec(config, make_plan(config)), keeps_reference=True)
        self.trainer = Trainer(self.spec, device, TIMEOUT)

    def share(self, samples):
        layout = self.spec.layout
        shares = pack(samples, packing_of(self.spec.config, True, layout.token_multiple), layout.data)
        return shares[layout.data_rank(dist.get_rank())]

    def samples(self, seed, **shape):
        samples = random_samples(seed, vocab=self.spec.model.architecture.vocab_size, **shape)
        return with_routes(samples, seed) if self.spec.config.router_replay.enabled else samples

    def update(self, step, sampling=SAMPLING, **shape):
        samples = self.samples(step, **shape)
        loss = WeightedLoss(sum(sample.loss_mask.sum() for sample in samples))
        result = self.trainer.forward_backward(self.share(samples), sampling, loss, is_last=True)
        record = {"pass": result}
        apply = self.trainer.optimizer.step

        def look_then_apply(step):
            record["gradients"] = self.gradients()
            return apply(step)

        self.trainer.optimizer.step = look_then_apply
        record["update"] = self.trainer.step(step)
        self.trainer.optimizer.step = apply
        return record | {"weights": self.weights()}

    def held(self):
        """The elements of parameters and of optimizer state and the bytes of moments: its own, and as `check` says."""
        layout, rank = self.spec.layout, dist.get_rank()
        stage = Stage.of(
            self.spec.model, self.spec.config.megatron_cfg, layout, rank * len(layout.stages) // layout.ranks
        )
        states = self.trainer.optimizer.state.values()
        actual = [
            sum(map(torch.numel, self.trainer.model.parameters())),
            sum(len(state.span) for state in states),
            sum(moment.nbytes for state in states for moment in state.moments),
        ]
        predicted = [sum(parameter.size for parameter in stage.parameters), *stage.optimized(rank)]
        if layout.fsdp:  # and the most that any rank keeps whole
            originals = {shard.parameter for shard in self.trainer.shards}
            kept = sum(own.untyped_storage().nbytes() // own.itemsize for own in originals)
            dist.all_gather_object(by_rank := [None] * layout.ranks, kept)
            return [*actual, max(by_rank)], [*predicted, stage.kept_whole]
        return actual, predicted

    def weights(self):
        return [_piece(shard, shard.data) for shard in self.trainer.shards if shard.is_kept is not False]

    def gradients(self):
        if self.trainer.adapters:
            return [_piece(shard, shard.within(shard.parameter.grad)) for shard in self.trainer.shards]
        if self.spec.layout.fsdp:
            sharded, replicas = self.trainer.optimizer._sharded, self.trainer.optimizer._replicas
            rows = [own.grad.to_local().cpu() for own in sharded.values()]
            dist.all_gather_object(everyone := [None] * replicas.size(), rows, replicas)
            whole = {parameter: torch.cat(parts) for parameter, *parts in zip(sharded, *everyone, strict=True)}
            return [_piece(shard, shard.within(whole[shard.parameter])) for shard in self.trainer.shards]
        ddp = self.trainer.optimizer.module
        for buffer in ddp.buffers + ddp.expert_parallel_buffers if ddp.ddp_config.use_distributed_optimizer else ():
            for bucket in buffer.buckets:  # each rank has reduced only its own slice
                group = buffer.data_parallel_group
                own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                dist.all_gather_into_tensor(bucket.grad_data, own, group=group)
        trained = (shard for shard in self.trainer.shards if shard.parameter.requires_grad)
        return [_piece(shard, shard.within(shard.parameter.main_grad)) for shard in trained]


def _piece(shard, values):
    return shard.weight.name, shard.weight.shape, shard.region, values.detach().float().cpu().clone()


def two_updates(device, overrides, sampling=SAMPLING, shape=None):
    rank = Rank(device, overrides)
    start = rank.weights()
    first = rank.update(1, sampling, **shape or {})
    rank.trainer.offload(Offload(1, True))  # as beside a colocated engine
    rank.trainer.reload()
    second = rank.update(2, sampling, **shape or {})
    reference = rank.trainer.forward(rank.share(rank.samples(1, **shape or {})), sampling, reference=True)
    return {"held": rank.held(), "start": start, 1: first, 2: second, "reference": reference, "end": rank.weights()}


def whole(pieces_by_rank):
    """Also requires that replicas agree exactly, and that the pieces cover every tensor."""
    tensors = {}
    for name, shape, region, values in (piece for pieces in pieces_by_rank for piece in pieces):
        held = tensors.setdefault(name, torch.full(shape, torch.nan))[region]
        assert held.isnan().all() or torch.equal(held, values), f"replicas of {name} differ"
        held.copy_(values)
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    return tensors


def total(passes):
    result = PassResult()
    for own in passes:
        result.add(own)
    return result


@dataclass
class Outcome:
    """One update, over all ranks."""

    loss: float
    logprobs: dict
    grad_norm: float
    gradients: dict
    weights: dict

    @classmethod
    def of(cls, records):
        result = total(record["pass"] for record in records)
        (norm,) = {record["update"].grad_norm for record in records}
        gradients, weights = (whole(record[part] for record in records) for part in ("gradients", "weights"))
        return cls(result.statistics["loss"], result.logprobs, norm, gradients, weights)


def worst_error(actual, expected, origin=None):
    """The largest error of any tensor, relative to that tensor's largest entry, or largest move from `origin`."""
    assert actual.keys() == expected.keys()
    sizes = {name: (tensor - (origin[name] if origin else 0)).abs().max() for name, tensor in expected.items()}
    floor = max(sizes.values()) * 1e-3  # a gradient that should cancel to 0 has no scale of its own
    return max(
        (float((actual[name] - expected[name]).abs().max() / sizes[name].clamp(floor)), name) for name in expected
    )
