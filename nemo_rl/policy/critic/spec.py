"""The arguments of a policy rank that holds a critic too. The driver imports this, so it must not import Megatron."""

from dataclasses import dataclass

from nemo_rl.policy.spec import PolicySpec


@dataclass(frozen=True, kw_only=True)
class ActorCriticSpec(PolicySpec):
    critic: PolicySpec
    shares_base: bool
