"""An episode weighs the same however it was split: in a step's updates, for a critic, and under a teacher."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from nemo_rl.algorithms.advantages import ScoredSample
from nemo_rl.algorithms.distillation import Distiller
from nemo_rl.algorithms.update import Updater
from nemo_rl.losses.interface import LossOutputs
from nemo_rl.policy.distillation.teacher_logprobs import SampledToken
from nemo_rl.records.trajectory import TeacherLogprobs
from nemo_rl.runtime.guard import Guard
from nemo_rl.tracking.timer import Timer
from tests.support import distillation
from tests.support.ranks import on_ranks
from tests.support.recipes import on_checkpoint
from tests.support.training import Rank, whole, worst_error
from tests.support.trees import SPLIT, WHOLE, random_trees, separate_paths
from tests.unit.policy import test_critic

pytestmark = pytest.mark.slow

GSPO = ["loss_fn={sequence_level_importance_ratios:true,token_level_loss:false,reference_policy_kl_penalty:0.1}"]


def episodes(separately=False):
    samples = []
    for number, tree in enumerate(random_trees(1, branches=9)):
        weight = tree.columns["weight"]
        columns = {"advantage": float(weight[0]), "sampler": weight / 9 - 6, "positive": 0, "environment": number % 2}
        samples.append(replace(tree, columns=columns | {"returns": weight, "old_values": weight[::-1]}))
    return [path for tree in samples for path, _ in separate_paths(tree)] if separately else samples


def by_mean_advantage(batch):
    """Each token's gradient depends on the advantages of its whole episode."""
    return LossOutputs(-batch.logprobs * batch.response_sum(batch.advantages) / batch.response_lengths)


def two_updates(device, overrides, kind=Updater):
    """The metrics of a step. Its second update is off policy, so the ratios are not 1."""
    rank = Rank(device, [*overrides, "policy.train_global_batch_size=2"])

    async def forward(samples, sampling, reference=False):
        logprobs = rank.trainer.forward(rank.share(samples), sampling, reference).logprobs
        return [logprobs[index] for index in range(len(samples))]

    async def forward_backward(samples, sampling, loss):
        splits.extend(bool(batch.whole) for batch in rank.share(samples))
        return rank.trainer.forward_backward(rank.share(samples), sampling, loss)

    async def step(number):
        return rank.trainer.step(number)

    async def teacher_logprobs(teacher, samples, temperature):
        return [TeacherLogprobs(teacher, (own.columns["returns"] - 6,)) for own in samples]

    policy, splits = SimpleNamespace(forward=forward, forward_backward=forward_backward, step=step), []
    policy.teacher_logprobs = teacher_logprobs
    rank.trainer.model.teacher_kl = SampledToken(rank.config.on_policy_distillation, ()).teacher_kl
    workers = SimpleNamespace(policy=policy, give_to_policy=lambda: asyncio.sleep(0))
    prompt = SimpleNamespace(example=SimpleNamespace(env_name="letters"))
    updater = kind(rank.config, workers, Guard(np.inf, 0, 0, None), Timer())
    return asyncio.run(updater.train(1, [ScoredSample(own, 0, prompt) for own in episodes()], 0, None)), any(splits)


def of_critic(device, overrides, separately):
    samples = [own.with_columns(old=-6.0) for own in episodes(separately)]
    with patch.object(test_critic, "batch", lambda: samples):
        return test_critic.both_passes(device, overrides)


def taught(device, overrides, separately):
    variants = {over: {"on_policy_distillation.kl_over": over} for over in ("sampled_token", "top_k", "vocabulary")}
    with patch.object(distillation, "distillation_samples", lambda _: episodes(separately)):
        return distillation.distil(device, overrides, variants)


@pytest.fixture(scope="module")
def runs(checkpoints):
    base = on_checkpoint(checkpoints["qwen2"])
    student = [*base, *distillation.taught_by(checkpoints["qwen3"], checkpoints["llama"])]
    custom = [*student, f"loss_fn.custom={__name__}.by_mean_advantage", "policy.generation.top_k=200"]
    jobs = {
        "whole": (two_updates, base + GSPO + WHOLE),
        "split": (two_updates, base + GSPO + SPLIT),
        "critic on paths": (of_critic, base, True),
        "critic": (of_critic, base + SPLIT, False),
        "student on paths": (taught, student, True),
        "student": (taught, student + SPLIT, False),
        "custom whole": (two_updates, custom + WHOLE, Distiller),
        "custom split": (two_updates, custom + SPLIT, Distiller),
    }
    return {name: result for name, (result,) in on_ranks(1, jobs).items()}


def test_sequence_level_ratios_give_the_same_step(runs):
    (expected, first_splits), (actual, second_splits) = runs["whole"], runs["split"]
    assert second_splits and not first_splits and abs(expected["probs_ratio"] - 1) > 1e-3
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_critic_has_the_gradients_of_the_separate_paths(runs):
    (statistics, gradients, _), expected = (
        test_critic.outcome([runs[name]], "critic") for name in ("critic", "critic on paths")
    )
    assert statistics == pytest.approx(expected[0], rel=1e-5)
    assert worst_error(gradients, expected[1])[0] < 1e-5


@pytest.mark.parametrize("over", ["sampled_token", "top_k", "vocabulary"])
def test_a_student_has_the_gradients_of_the_separate_paths(runs, over):
    (result, gradients), (expected, of_paths) = runs["student"][over], runs["student on paths"][over]
    assert result.statistics == pytest.approx(expected.statistics, rel=1e-4, abs=1e-6)
    assert worst_error(whole([gradients]), whole([of_paths]))[0] < 1e-5


def test_a_custom_loss_sees_the_teachers_advantages_of_the_whole_tree(runs):
    (expected, first_splits), (actual, second_splits) = runs["custom whole"], runs["custom split"]
    assert second_splits and not first_splits and abs(expected["teacher_kl"]) > 0.01
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)
