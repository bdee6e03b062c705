"""Prompts through the real embedded engine and a real reward worker, in this process."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from nemo_rl.config.schema.asynchrony import Asynchrony
from nemo_rl.errors import RunError
from nemo_rl.rollout.batches import Batches
from nemo_rl.rollout.validation import Validator
from tests.support.engines import embedded_engine
from tests.support.models import VOCAB
from tests.support.recipes import tiny
from tests.support.rollouts import Speaker, with_rollouts


@pytest.fixture
def collect(checkpoints):
    def collect(work, prompts, vocabulary=VOCAB):
        engine = embedded_engine(checkpoints["llama"])
        engines = SimpleNamespace(generate=lambda request, affinity: engine.generate(request))
        sizes = {"group_size": 8, "max_new_tokens": 6, "max_total_tokens": 26}
        env = {"reward": "tests.support.rewards.lucky_draws"}
        return with_rollouts(work, lambda _: engines, prompts, env, vocabulary=vocabulary, **sizes)

    return collect


def dynamic(*overrides):
    config = tiny(
        "grpo={use_dynamic_sampling:true,num_prompts_per_step:2,dynamic_sampling_max_gen_batches:3}", *overrides
    )
    return lambda prompts, rollouts: Batches(prompts, rollouts, config.grpo, Asynchrony()).next(1)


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
        return [validator.is_due(step, step == 5) and len((await validator.run()).groups) for step in range(6)]

    assert collect(steps, ["0", "0"]) == [False, False, False, False, 2, 2]


class Unsteady(Speaker):
    """Its response times have a long tail."""

    version, random = 0, random.Random(0)

    async def until_serving(self):
        await asyncio.sleep(0)

    async def generate(self, request, affinity):
        started, answer = self.version, await super().generate(request, affinity)
        for _ in range(min(300, int(self.random.paretovariate(0.7)))):
            await asyncio.sleep(0)
        answer.versions[:], answer.versions[0] = self.version, started
        return answer


@pytest.mark.parametrize("seed", range(12))
def test_at_any_lead_steps_get_the_same_prompts_within_the_age_limit_and_can_resume(seed):
    rng = random.Random(seed)
    age, is_dynamic, held = rng.randint(1, 3), rng.random() < 0.5, rng.choice([None, 4])
    config = tiny(f"grpo={{num_prompts_per_step:2,use_dynamic_sampling:{is_dynamic},max_num_steps:9}}").grpo
    prompts = [f"{rng.choice('0344')} {n}" + "0" * rng.choice([0, 0, 0, 30]) for n in range(rng.randint(12, 40))]

    def steps(asynchrony, first=1, position=0):
        async def work(stream, rollouts):
            stream.position, batches, seen = position, Batches(stream, rollouts, config, asynchrony), []
            for step in range(first, 10):
                rollouts.engines.version = step - 1
                foreseen.append(early := await batches.upcoming() if rng.random() < 0.5 else None)
                if not (batch := await batches.next(step)).groups:
                    break
                assert early in (None, batch)
                seen.append(([own.prompt.serial for own in batch.groups], batch.prompts_drawn, batch.dropped_prompts))
                ages.append(batch.age(step))
            return seen

        env = {"reward": "tests.support.rewards.lucky_draws_async"}
        return with_rollouts(work, lambda own: Unsteady(str, own), prompts, env, group_size=8, max_total_tokens=40)

    ages, foreseen = [], []
    in_step = steps(Asynchrony())
    assert set(ages) == {0} and steps(Asynchrony(age, max_held=held)) == in_step
    assert 1 <= max(ages) <= (1 if held else age)
    assert steps(Asynchrony(age), 3, in_step[1][1]) == in_step[2:]
    assert any(foreseen) or is_dynamic
