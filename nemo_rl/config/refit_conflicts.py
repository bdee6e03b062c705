"""Recipes in which a delta refit could not run, or would save nothing."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.refit import DELTA_REFIT

_SAVES_NOTHING = {
    "policy.generation.colocated.enabled": "Colocated engines read the weights on their own device, so none are sent.",
    "policy.megatron_cfg.peft.enabled": "Under LoRA a refit sends only the adapter, all of which changes in a step.",
    "grpo.rollout_dumps.read_dir": "A run that trains on dumps has no engines to refit.",
    "grpo.rollout_dumps.generate_only": "A run that only generates never changes its weights.",
}


def delta_refit_conflicts(config: Config) -> Iterator[Problem]:
    delta, key = config.policy.generation.delta_refit, f"{DELTA_REFIT}.enabled"
    if not delta.enabled:
        return
    for other, cause in _SAVES_NOTHING.items():
        if config.at(other):
            yield Problem(key, cause, f"Turn off this or {other}.", (other,), ({key: False},))
    if config.cluster.in_process and not delta.shared_dir:
        cause, other = "One process cannot be both ends of a Gloo link.", "cluster.in_process"
        yield Problem(key, cause, f"Set {DELTA_REFIT}.shared_dir, or turn off {other}.", (other,), ({other: False},))
