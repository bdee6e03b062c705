"""A policy rank with two teachers, and the recipes for that."""

from dataclasses import replace

import torch.distributed as dist

from nemo_rl.algorithms.distillation import find_teachers
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.losses.distillation import DistillationObjective
from nemo_rl.planning.plan import make_plan
from nemo_rl.policy.distillation.teachers import Teachers
from nemo_rl.policy.group import packing_of
from tests.support.models import VOCAB, random_samples
from tests.support.packing import pack
from tests.support.ranks import TIMEOUT
from tests.support.recipes import megatron
from tests.support.training import SAMPLING, Rank, total

DISTILLING = "distillation-glm5.2-tiny-1n0g-megatron"
TEACHERS = "on_policy_distillation.teacher_model_by_agent_name"
TWO_ENVIRONMENTS = [
    "data.train=[{dataset_name:CommonestLetter,env_name:letters},{dataset_name:CommonestLetter,env_name:more}]",
    "env.more={reward:nemo_rl.environments.toy.coin_flip,num_workers:1}",
]


def distillation(**settings):
    return [f"++on_policy_distillation.{name}={value}" for name, value in settings.items()]


def layout_of(alias, **axes):
    return [
        own.replace("policy.megatron_cfg", f"on_policy_distillation.teacher_overrides.{alias}")
        for own in megatron(**axes)
    ]


def taught_by(letters, more):
    entries = f"{{letters:'{letters}',more:'{more}'}}"
    settings = distillation(
        enabled=True, teacher_model_by_agent_name=entries, default_teacher_cfg="{tokenizer_name:bytes}"
    )
    return [*TWO_ENVIRONMENTS, *settings]


def distillation_samples(groups=3):
    """Every third has the second teacher, so that micro-batches and even groups mix the two."""
    samples = random_samples(1, groups=groups)
    columns = ({"advantage": own.columns["weight"][0], "sampler": -5.0, "positive": 0} for own in samples)
    return [
        replace(own, columns=c | {"environment": int(n % 3 == 1)})
        for n, (own, c) in enumerate(zip(samples, columns, strict=True))
    ]


def distil(device, overrides, variants, groups=3, sampling=SAMPLING):
    """By name, the statistics and this rank's gradients under each variant's changes to the recipe."""
    rank, results = Rank(device, [*overrides, *megatron(**{"optimizer.lr": 0})]), {}
    found = find_teachers(rank.config, make_plan(rank.config), Tokenizer(rank.config.policy.tokenizer, VOCAB))
    teachers = Teachers(replace(rank.spec, distillation=found), rank.trainer.model, TIMEOUT)
    for name, changes in variants.items():
        config, samples, trainer = rank.config.changed(changes), distillation_samples(groups), rank.trainer
        teachers.configure(config.on_policy_distillation)
        for teacher, spec in enumerate(found.teachers):
            own = [index for index, sample in enumerate(samples) if sample.columns["environment"] == teacher]
            shares = pack(
                [samples[i] for i in own], packing_of(spec.config, False, spec.layout.token_multiple), spec.layout.data
            )
            result = teachers.score(teacher, shares[spec.layout.data_rank(dist.get_rank())], sampling.temperature)
            dist.all_gather_object(everyone := [None] * dist.get_world_size(), result)
            for index, teacher_logprobs in total(everyone).teacher_logprobs.items():
                samples[own[index]] = replace(samples[own[index]], teacher_logprobs=teacher_logprobs)
        tokens = sum(int(sample.loss_mask.sum()) for sample in samples)
        loss = DistillationObjective(
            config.loss_fn, tokens, len(samples), 0, distillation=config.on_policy_distillation
        )
        with teachers.heads_on_device():
            result = trainer.forward_backward(rank.share(samples), sampling, loss)
        trainer.optimizer.reduce_gradients()
        results[name] = result, rank.gradients()
        trainer.optimizer.step(1)
    return results
