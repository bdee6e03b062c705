"""Scoring held-out prompts. They get the same seeds every time, so a change in the score is a change in the policy."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

from nemo_rl.config import Config
from nemo_rl.config.metrics import logged_ks, named_ks, required_metrics, unknown_metric
from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.schema.grpo import OnlineConfig
from nemo_rl.data.examples import Example
from nemo_rl.data.prompts import Prompt
from nemo_rl.generation.group import Engines
from nemo_rl.records.sampling import Sampling
from nemo_rl.rollout.inputs import Inputs
from nemo_rl.rollout.prompt_scores import PromptScores
from nemo_rl.rollout.rollouts import Group, Rollouts
from nemo_rl.tracking.metrics import Metrics, under
from nemo_rl.tracking.timer import Timer

logger = logging.getLogger(__name__)

HOW_TO_GET_ACCURACY = "Set env.<name>.solved_by or solved_threshold"


@dataclass(frozen=True)
class Validation:
    groups: list[Group]
    metrics: Metrics


@dataclass(frozen=True)
class Validator:
    prompts: Sequence[Prompt]
    rollouts: Rollouts
    config: OnlineConfig
    overlong: Sequence[Example] = ()  # too long to be among `prompts`
    required: Mapping[str, str] = field(default_factory=dict)  # the metrics that the recipe acts on, by its key
    more_ks: Sequence[int] = ()
    is_mixed: bool = False  # the recipe has several environments

    @classmethod
    def of(cls, config: Config, inputs: Inputs, engines: Engines, timer: Timer) -> "Validator":
        generation = config.policy.generation
        grpo = config.online
        sampling = Sampling(generation.val_temperature, generation.val_top_p, generation.val_top_k)
        rollouts = Rollouts.of(config, inputs, engines, timer)
        rollouts = replace(rollouts, settings=replace(rollouts.settings, sampling=sampling), seed=(grpo.seed, 1))
        return cls(
            prompts=inputs.validation if engines.workers else [],
            rollouts=replace(rollouts, group_size=grpo.val_num_generations_per_prompt),
            config=grpo,
            overlong=inputs.overlong_validation,
            required=required_metrics(config),
            more_ks=named_ks(config),
            is_mixed=len(config.data.environments) > 1,
        )

    async def generate(self) -> list[Group]:
        parts = batched(self.prompts, self.config.val_batch_size or len(self.prompts))
        with self.rollouts.timer("total_validation_time"):
            return [group for part in parts for group in await self.rollouts.collect(part)]

    async def run(self) -> Validation:
        groups = await self.generate()
        metrics = validation_metrics(groups, self.overlong, self.more_ks, self.is_mixed)
        for key, metric in self.required.items():
            if metric not in metrics:
                raise _missing(key, metric, metrics)
        return Validation(groups, metrics)

    def is_due(self, step: int, is_last: bool) -> bool:
        return bool(self.prompts) and self.config.validates(step, is_last)

    def is_good_enough(self, metrics: Metrics) -> bool:
        metric, threshold = self.config.stop_at_validation_metric, self.config.stop_at_validation_threshold
        if threshold is None or metrics.get(f"validation/{metric}", -math.inf) < threshold:
            return False
        logger.info("Validation %s has reached %g, so the run ends.", metric, threshold)
        return True


def validation_metrics(
    groups: Sequence[Group], overlong: Sequence[Example] = (), more_ks: Sequence[int] = (), is_mixed: bool = False
) -> Metrics:
    """The names under `validation/`: over all prompts, for each data set, and in a mix for each environment."""
    n = len(groups[0].trajectories)
    scores = PromptScores.of(groups, overlong, sorted({*logged_ks(n), *more_ks}))
    metrics = _logged(scores, n)
    for name, part in scores.by("dataset").items():
        metrics |= under(f"dataset/{name}", _logged(part, n))
    for name, part in scores.by("env_name").items() if is_mixed else ():
        metrics |= under(f"env/{name}", _logged(part, n))
    return metrics


def _logged(scores: PromptScores, n: int) -> Metrics:
    metrics = {}
    for name, estimate in scores.estimates().items():
        metrics[name] = estimate.value
        if name.startswith("pass@"):
            metrics |= {f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        if name == f"pass@{n}":
            metrics["pass_k"] = estimate.value
    return metrics | scores.counts()


def _missing(key: str, metric: str, metrics: Metrics) -> RecipeError:
    if "reward/" not in metric and metric.rpartition("/")[2].startswith(("accuracy", "pass")):
        cause = f"There is no {metric}, since the rewards do not say which responses are right."
        return refuse(key, cause, f"{HOW_TO_GET_ACCURACY}, or go by a reward.")
    return RecipeError([unknown_metric(key, "validation", metric, list(metrics))])
