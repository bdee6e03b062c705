"""What the updater asks before a weight changes. The loss is real, and the policy's log-probabilities are given."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl.algorithms.advantages import ScoredSample
from nemo_rl.algorithms.update import Updater
from nemo_rl.losses.interface import ScoredTokens
from nemo_rl.policy.spec import PassResult, Update
from nemo_rl.records.trajectory import Sample
from nemo_rl.runtime.guard import Guard, Mismatch
from nemo_rl.tracking.timer import Timer
from tests.support.recipes import tiny

TOKENS = np.arange(3, dtype=np.int32)
SAMPLE = Sample(TOKENS, TOKENS, TOKENS >= 0, {"sampler": np.full(3, -1, np.float32), "advantage": 1.0, "positive": 0})


def two_updates_in_exact_mode(errors, updates):
    """Passes without gradients equal the sampler, and the two that train are off by `errors`."""

    async def forward(samples, sampling, reference=False):
        return [own.columns["sampler"] for own in samples]

    async def forward_backward(samples, sampling, loss):
        columns = {name: torch.tensor(np.broadcast_to(own, 3)) for name, own in samples[0].columns.items()}
        logprobs = columns["sampler"] + errors[len(updates)]
        _, statistics = loss(ScoredTokens(logprobs, logprobs, columns, torch.zeros(3, dtype=torch.long), 1))
        return PassResult(statistics={name: float(own) for name, own in statistics.items()})

    async def step(number):
        updates.append(number)
        return Update(1, 0, 0)

    policy = SimpleNamespace(forward=forward, forward_backward=forward_backward, step=step)
    workers = SimpleNamespace(policy=policy, give_to_policy=lambda: asyncio.sleep(0))
    updater = Updater(tiny("policy.train_global_batch_size=1"), workers, Guard(0, 0, 0, None, exact=True), Timer())
    asyncio.run(updater.train(1, [ScoredSample(SAMPLE, 1, None)] * 2, 0, None))


def test_exact_mode_judges_the_first_training_pass_of_a_step_with_several():
    with pytest.raises(Mismatch, match="the pass that trains"):
        two_updates_in_exact_mode([1e-6, 0], updates := [])
    assert updates == []
    two_updates_in_exact_mode([0, 0.1], updates)
    assert updates == [1, 1]


def test_an_interruption_is_left_out_of_the_phases_around_it(monkeypatch):
    timer, clock = Timer(), SimpleNamespace(now=0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    with timer("training"):
        clock.now += 1
        with timer.apart("proof"):
            clock.now += 10
        clock.now += 2
    with timer("refit"):
        clock.now += 4
    assert timer.take() == {"training": 3, "proof": 10, "refit": 4}
