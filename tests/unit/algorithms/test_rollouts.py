"""Prompts through the real embedded engine and a real reward worker, in this process."""

import asyncio

import numpy as np
import pytest

from nemo_rl.algorithms.batches import Batches
from nemo_rl.algorithms.rollouts import Rollouts
from nemo_rl.algorithms.validation import Validator, validation_metrics
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.examples import Example
from nemo_rl.data.prompts import PromptStream
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments.environment import Environment
from nemo_rl.errors import RunError
from nemo_rl.records.sampling import Sampling
from nemo_rl.tracking.timer import Timer
from tests.support.engines import embedded_engine
from tests.support.groups import group
from tests.support.models import VOCAB
from tests.support.recipes import tiny


@pytest.fixture
def collect(checkpoints, tmp_path):
    def collect(work, prompts, vocabulary=VOCAB):
        environment = Environment("e", EnvConfig(reward="tests.support.rewards.lucky_draws", num_workers=1))
        tokenizer = Tokenizer(TokenizerConfig(name="bytes"), vocabulary)
        examples = [Example([{"role": "user", "content": text}], None, {}, text, "e") for text in prompts]
        engine = embedded_engine(checkpoints["llama"])
        rollouts = Rollouts(engine, {"e": environment}, tokenizer, Sampling(), 8, 6, 26, (0, 0), Timer())
        try:
            return asyncio.run(work(PromptStream(examples, tokenizer.encode, 25), rollouts))
        finally:
            environment.close()

    return collect


def dynamic(*overrides):
    config = tiny(
        "grpo={use_dynamic_sampling:true,num_prompts_per_step:2,dynamic_sampling_max_gen_batches:3}", *overrides
    )
    return lambda prompts, rollouts: Batches(prompts, rollouts, config.grpo).next(1)


def test_dynamic_sampling_keeps_a_group_with_one_success_whole(collect):
    batch = collect(dynamic("grpo.use_leave_one_out_baseline=true"), ["0", "1", "8", "0", "7", "3", "2"])
    assert [sum(own.rewards) for own in batch.groups] == [1, 7] and all(len(own.rewards) == 8 for own in batch.groups)
    assert (batch.rounds, len(batch.generated)) == (3, 6)


@pytest.mark.parametrize("rows", [2, 20])
def test_dynamic_sampling_stops_clearly_when_every_reward_is_zero(collect, rows):
    with pytest.raises(RunError, match=r"found 0 of the 2 groups.*mean 0\)"):
        collect(dynamic(), ["0"] * rows)


def test_equal_prompts_are_separate_groups_with_their_own_seeds_and_fit_the_context(collect):
    first, second, longer = collect(lambda prompts, rollouts: rollouts.collect(prompts.take(3)), ["0", "0", "00000"])
    responses = {own.response.tobytes() for own in first.trajectories + second.trajectories}
    assert len(responses) == 16 and first.trajectories[0].group != second.trajectories[0].group
    assert max(len(own.prompt) + len(own.response) for own in longer.trajectories) == 26


def test_an_id_in_the_vocabularys_padding_is_an_error(collect):
    with pytest.raises(RunError, match="vocabulary's padding"):
        collect(lambda prompts, rollouts: rollouts.collect(prompts.take(2)), ["0", "0"], vocabulary=257)


def test_validation_runs_when_due(collect):
    config = tiny("grpo={val_period:2,val_start_at:3,val_at_start:false,val_batch_size:1}").grpo

    async def steps(prompts, rollouts):
        validator = Validator(prompts.take(2), rollouts, config)
        return [len(await validator.if_due(step, step == 5)) for step in range(1, 6)]

    assert collect(steps, ["0", "0"]) == [0, 0, 0, 2, 2]


def test_validation_metrics():
    metrics = validation_metrics([group(0, 0, 1, None), group(0, 0, 0, 0)])
    assert metrics == {"accuracy": np.float64(1) / 7, "pass_k": 0.5, "avg_length": 3, "verifier_failures": 1}
