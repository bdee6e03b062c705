"""Independent references for the optimizers, and what the ranks of their tests run."""

import math
from unittest.mock import patch

import torch
import torch.distributed as dist

from nemo_rl.kernels import backend
from nemo_rl.policy.checkpoint import restore
from nemo_rl.policy.group import packing_of
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.policy.optim import reductions, rules, whole_matrices
from nemo_rl.policy.optim.newton_schulz import polynomials
from tests.support.packing import pack
from tests.support.saving import save, store_at
from tests.support.training import SAMPLING, Rank, WeightedLoss

ONE_MICRO_BATCH = "policy.sequence_packing.train_mb_tokens=4000"


def newton_schulz(matrix, steps):
    """By its definition: the polynomials, applied to the singular values in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


class _Muon(torch.optim.Optimizer):
    def __init__(self, weights, config):
        super().__init__(weights, {})
        self._config = config

    def step(self):
        config, (weight,) = self._config, self.param_groups[0]["params"]
        beta, (rows, columns) = config.muon_momentum, weight.shape
        self.state[weight] = momentum = beta * self.state.get(weight, 0) + (1 - beta) * weight.grad
        ahead = beta * momentum + (1 - beta) * weight.grad if config.muon_nesterov else momentum
        scale = max(rows, columns) if config.muon_scale_mode == "spectral" else rows / columns
        scale = max(1, scale) if config.muon_scale_mode == "shape_scaling" else scale
        update = newton_schulz(ahead, polynomials(config.muon_coefficient_type, config.muon_num_ns_steps))
        weight -= config.lr * config.muon_extra_scale_factor * math.sqrt(scale) * update


def is_for_muon(name, weight):
    return weight.dim() == 2 and "embed_tokens" not in name and "lm_head" not in name


def reference_weights(config, start, outcomes, clip):
    """After each outcome's gradients, in float64. torch's optimizers make the move, and decoupled decay is added."""
    result = {name: weight.double() for name, weight in start.items()}
    is_coupled = config.decoupled_weight_decay is False or (
        config.optimizer == "sgd" and not config.decoupled_weight_decay
    )
    for name in outcomes[0].gradients:
        weight = result[name]
        decay = config.weight_decay * (weight.dim() > 1)
        settings = {"lr": config.lr, "weight_decay": decay * is_coupled}
        if config.optimizer == "muon" and is_for_muon(name, weight):
            optimizer = _Muon([weight], config)
        elif config.optimizer in ("muon", "adam"):
            optimizer = torch.optim.Adam([weight], eps=config.adam_eps, **settings)
        else:
            optimizer = torch.optim.SGD(
                [weight], momentum=config.sgd_momentum * (config.optimizer == "sgd"), **settings
            )
        for outcome in outcomes:
            before, gradient = weight.clone(), clipped(outcome, name, clip).double()
            weight.grad = gradient.sign() if config.optimizer == "signsgd" else gradient
            optimizer.step()
            shrinks = (before - weight) * before >= 0 if config.cautious_weight_decay else True
            weight -= before * shrinks * config.lr * decay * (not is_coupled)
    return result


def clipped(outcome, name, clip):
    return outcome.gradients[name] * min(1, clip / (outcome.grad_norm + 1e-6))


def in_small_pieces(device):
    """For the rest of the launch, so that a tiny model takes several chunks and rounds."""
    rules.UPDATED_AT_ONCE, whole_matrices.ORTHOGONALISED_AT_ONCE, reductions.REDUCED_AT_ONCE = 5001, 7000, 30_001


def through_layouts(device, layouts, folder):
    """An update at each layout, which loads what the one before it saved."""
    store, records = store_at(folder), []
    for step, overrides in enumerate(layouts):
        rank = Rank(device, overrides)
        if step:
            restore(rank.trainer, rank.spec, store.newest_first()[0].tensors, step)
        records.append(rank.update(step + 1) | {"held": rank.held()})
        if step + 1 < len(layouts):
            save(rank, store, step + 1)
    return records


def broken_and_not(device, overrides, folder):
    """Weights and state after two updates. One run resumes after the first, and then meets a NaN."""
    unbroken, store = Rank(device, overrides), store_at(folder)
    unbroken.update(1)
    save(unbroken, store, 1, meanwhile=lambda: unbroken.update(2))
    resumed = Rank(device, overrides)
    restore(resumed.trainer, resumed.spec, store.newest_first()[0].tensors, 1)
    loss = WeightedLoss(math.nan if dist.get_rank() == 0 else 1)
    resumed.trainer.forward_backward(resumed.share(resumed.samples(2)), SAMPLING, loss)
    assert math.isnan(resumed.trainer.step(2).grad_norm)
    resumed.update(2)
    return [_everything(rank.trainer) for rank in (unbroken, resumed)]


def _everything(trainer):
    state = [tensor for own in trainer.optimizer.state.values() for tensor in own.tensors.values()]
    with trainer.optimizer.state_on_device():
        return [tensor.detach().cpu().clone() for tensor in (*trainer.model.parameters(), *state)]


def _backward(rank, voter):
    packing = packing_of(rank.spec.config, True, rank.spec.layout.token_multiple)
    rank.trainer.forward_backward(pack(rank.samples(voter), packing, 1)[0], SAMPLING, WeightedLoss(100))


def passes_of_one_step(device, overrides, voters, is_fused):
    """The gradients after a pass for each voter, and how often the kernel added to them."""
    from nemo_rl.kernels import accumulation_triton

    with (
        patch.object(backend, "is_fused", lambda kernel, _: is_fused and kernel == "gradient_sums"),
        patch.object(accumulation_triton, "accumulate", wraps=accumulation_triton.accumulate) as kernel,
    ):
        rank = Rank(device, [*overrides, ONE_MICRO_BATCH])
    for voter in voters:
        _backward(rank, voter)
    return rank.gradients(), kernel.call_count


def each_voters_gradients(device, overrides, voters):
    """On one rank, at a rate of 0."""
    rank, result = Rank(device, [*overrides, ONE_MICRO_BATCH, "policy.megatron_cfg.optimizer.lr=0"]), []
    for voter in range(voters):
        _backward(rank, voter)
        result.append(rank.gradients())
        rank.trainer.step(1)
    return rank.weights(), result


def one_vote(device, overrides):
    rank = Rank(device, [*overrides, ONE_MICRO_BATCH])
    _backward(rank, rank.spec.layout.data_rank(dist.get_rank()))
    return rank.trainer.step(1).grad_norm, rank.weights()


def summed_in_bfloat16(device, by_rank, dtype, is_sharded, update=0):
    """Each rank has one value, many times over."""
    size = 40_000 + (not is_sharded)
    gradients = torch.full((size,), by_rank[dist.get_rank()], dtype=dtype, device=device)
    reductions.sum_in_bfloat16([(gradients, Axis.of(dist.group.WORLD))], is_sharded, update)
    return (gradients.chunk(len(by_rank))[dist.get_rank()] if is_sharded else gradients).double().cpu()
