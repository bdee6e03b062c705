"""A custom loss that restates GRPO, on real ranks."""

import numpy as np
import pytest
import torch

from nemo_rl.losses import LossOutputs
from nemo_rl.losses.objective import Objective
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron
from tests.support.training import SAMPLING, Rank, whole, worst_error

CUSTOM = ["loss_fn.custom=tests.unit.losses.test_custom_loss.ppo", "+loss_fn.options.clip=0.2"]


def ppo(batch, clip):
    ratio = (batch.logprobs - batch.old_logprobs).exp()
    return LossOutputs(-torch.minimum(ratio * batch.advantages, ratio.clamp(1 - clip, 1 + clip) * batch.advantages))


def gradients(device, overrides):
    rank, rng = Rank(device, overrides), np.random.default_rng(0)
    samples = []
    for sample in rank.samples(1):
        old = rng.normal(-3, 0.5, sample.loss_mask.sum()).astype(np.float32)  # so that some ratios are clipped
        samples.append(sample.with_columns(advantage=rng.normal(), old=old, sampler=old, positive=0.0))
    loss = Objective(rank.config.loss_fn, sum(int(sample.loss_mask.sum()) for sample in samples), len(samples), 0)
    rank.trainer.forward_backward(rank.share(samples), SAMPLING, loss)
    found, step = [], rank.trainer.optimizer.step
    rank.trainer.optimizer.step = lambda number: found.extend(rank.gradients()) or step(number)
    rank.trainer.step(1)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("by_token", [True, False])
def test_it_gives_grpos_gradients_at_dp2_and_cp2(by_token):
    base = [f"loss_fn.token_level_loss={by_token}"]
    grpo = whole(on_ranks(1, {"grpo": (gradients, base)})["grpo"])
    jobs = {"dp2": base + CUSTOM, "cp2": base + CUSTOM + megatron(cp=2), "wider": [*base, CUSTOM[0], CUSTOM[1] + "9"]}
    found = on_ranks(2, {name: (gradients, overrides) for name, overrides in jobs.items()})
    errors = {name: worst_error(whole(ranks), grpo)[0] for name, ranks in found.items()}
    assert errors["dp2"] < 1e-4 and errors["cp2"] < 1e-4 and errors["wider"] > 1e-2, errors
