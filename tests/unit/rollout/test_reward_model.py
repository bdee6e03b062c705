"""A reward model's keys, its plan, and the queue in front of its ranks."""

import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.scoring.scorer import Scorer
from nemo_rl.checking.suggestions import Search
from nemo_rl.checking.verdict import judge
from nemo_rl.config.problems import RecipeError
from nemo_rl.errors import RunError
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.reward_models import plan_reward_models
from nemo_rl.runtime.reward_ranks import RewardRanks, as_samples
from tests.support.recipes import FLAGSHIP, TINY, tiny

MODEL = "++env.letters.model_name=examples/models/glm5.2-tiny"
RANDOM = [MODEL, "env.letters.reward=null", "++env.letters.random_init=true"]


@pytest.mark.parametrize(
    ("overrides", "key", "cause"),
    [
        ([MODEL, RANDOM[2]], "env.letters.model_name", "other rewards replace"),
        (RANDOM[:2], "env.letters.model_name", "It is a language model"),
        (["++env.letters.precision=float32"], "env.letters.precision", "names none"),
        (["env.letters.reward=reward_model"], "env.letters.reward", "has no reward model"),
        ([*RANDOM, "++env.letters.options={a: 1}"], "env.letters.options", "does not take it"),
        ([*RANDOM, "++env.letters.max_model_len=4097"], "env.letters.max_model_len", "context is 4096"),
        (["++env.judge.model_name=a/b"], "env.judge", "No data set uses"),
        ([*RANDOM, "++env.letters.megatron_cfg.num_layers_in_last_pipeline_stage=9",
          "++env.letters.megatron_cfg.pipeline_model_parallel_size=2", "cluster.cpu_ranks=2"],
         "env.letters.megatron_cfg.", ""),
    ],
)  # fmt: skip
def test_check_names_the_key(overrides, key, cause):
    (error,) = judge(Subject(TINY, overrides), GPUS["H100"]).diagnosis.errors
    assert error.key.startswith(key) and cause in error.cause, error


def test_check_counts_a_744b_reward_model_in_every_phase():
    alone = judge(Subject(FLAGSHIP), GPUS["H100"])
    config = alone.diagnosis.recipe.config
    layout = "{expert_model_parallel_size: 256, tensor_model_parallel_size: 8}"
    keys = {"model_name": config.policy.model_name, "random_init": "true", "megatron_cfg": layout}
    beside = judge(Subject(FLAGSHIP, [f"++env.math.{key}={value}" for key, value in keys.items()]), GPUS["H100"])
    assert not beside.diagnosis.errors
    (planned,) = beside.reward_models
    weights = planned.memory()["weights"]
    assert 2 * 744e9 / 256 < weights < 2 * 744e9 / 64
    for before, after in zip(alone.resources.memory.stages, beside.resources.memory.stages, strict=True):
        assert after.phases["training"]["weights"] - before.phases["training"]["weights"] == pytest.approx(weights)
        assert after.phases["generation"]["weights"] >= weights


@pytest.mark.slow
def test_a_suggested_layout_has_the_peak_that_check_gives_it_beside_the_reward_model():
    keys = ["++env.math.model_name=Qwen/Qwen2.5-1.5B", "++env.math.random_init=true"]
    subject = Subject("grpo_math_1B_megatron", keys)
    found = subject.diagnose()
    suggestions = Search(subject, found.recipe.config, found.model, GPUS["H100"], None).best()
    assert suggestions
    for own in suggestions:
        verdict = judge(Subject(subject.name, [*keys, *own.overrides]), GPUS["H100"])
        assert verdict.reward_models and verdict.resources.memory.peak == pytest.approx(own.peak_memory)


def test_score_says_why_it_cannot_run_one():
    with pytest.raises(RecipeError, match="nemo-rl eval"):
        Scorer(tiny(*RANDOM), with_noise=False)


class Summing:
    """A rank whose score is the sum of the tokens that lead to a sample's label."""

    def __init__(self):
        self.passes, self.is_busy, self.error = 0, False, None

    async def call(self, method, shard):
        assert not self.is_busy
        self.passes, self.is_busy = self.passes + 1, True
        await asyncio.sleep(0)
        self.is_busy = False
        if self.error:
            raise self.error
        return {index: float(s.prompt.sum() + s.response[:-1].sum()) for index, s in shard.samples.items()}


def ranks_of(count, monkeypatch):
    for name in ("pickled", "stored_once"):
        monkeypatch.setattr(f"nemo_rl.runtime.reward_ranks.{name}", lambda shard: shard)
    (planned,) = plan_reward_models(tiny(*RANDOM, f"cluster.cpu_ranks={count}"))
    workers = [Summing() for _ in range(count)]
    return workers, RewardRanks(workers, SimpleNamespace(config=planned.config, layout=planned.layout))


def random_groups(seed):
    rng = random.Random(seed)
    return [
        [np.array(start + rng.choices(range(1, 3), k=rng.randint(not start, 4)), np.int32) for _ in range(size)]
        for size, start in ((rng.randint(1, 4), rng.choices(range(9), k=rng.randint(0, 5))) for _ in range(30))
    ]


def test_samples_hold_each_conversation_whole():
    for group in random_groups(0):
        for tokens, sample in zip(group, as_samples(group), strict=True):
            assert [*sample.prompt, *sample.response[:-1]] == list(tokens) and len(sample.prompt)
            assert np.flatnonzero(sample.loss_mask).tolist() == [len(sample.response) - 1]


@pytest.mark.parametrize(("count", "passes"), [(1, 30), (2, 1)])
def test_each_group_gets_its_own_scores_or_the_failure(monkeypatch, count, passes):
    (workers, ranks), groups = ranks_of(count, monkeypatch), random_groups(count)

    async def ask():
        asked = [asyncio.create_task(ranks.score(group)) for group in groups]
        await asyncio.sleep(0)
        asked[0].cancel()
        return await asyncio.gather(*asked[1:], return_exceptions=True)

    assert asyncio.run(ask()) == [[tokens.sum() for tokens in group] for group in groups[1:]]
    assert workers[0].passes == passes
    workers[0].error = RunError("lost")
    assert asyncio.run(ask()) == [workers[0].error] * (len(groups) - 1)
