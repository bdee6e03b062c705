"""What PPO's critic adds to a run's memory. Its weights and optimizer stay and leave together with the policy's."""

from dataclasses import replace

from nemo_rl.config import Config
from nemo_rl.planning.memory import COMMUNICATOR, FRAGMENTATION, Memory, Parts, RankMemory, estimate_stage
from nemo_rl.planning.parameters import Stage
from nemo_rl.planning.plan import Plan, policy_ranks_per_node

CRITIC_TRAINING = "the critic's training"
_ON_HOST = "critic"


def with_critic(memory: Memory, config: Config, plan: Plan) -> Memory:
    if not plan.critic:
        return memory
    as_policy, count, stages = plan.of_critic(config), len(plan.critic.layout.stages), len(memory.stages)
    of_critic = [estimate_stage(*as_policy, index, memory.engine) for index in range(count)]

    def fullest(stage: int) -> RankMemory:
        """Several of the critic's stages may share ranks with one of the policy's."""
        beside = range(stage * count // stages, -(-(stage + 1) * count // stages))
        return max((_joined(memory.stages[stage], of_critic[i], i, plan) for i in beside), key=lambda rank: rank.peak)

    joined = list(map(fullest, range(stages)))
    on_host = policy_ranks_per_node(config, plan) * max(stage.host[_ON_HOST] for stage in joined)
    return replace(memory, stages=joined, node=memory.node | {_ON_HOST: on_host})


def _joined(policy: RankMemory, critic: RankMemory, stage: int, plan: Plan) -> RankMemory:
    assert plan.critic
    layout, training = plan.critic.layout, critic.phases["training"]
    held = {part: training[part] for part in ("weights", "optimizer")}
    if plan.critic.shares_base:
        held["weights"] = 4 * Stage.of(plan.critic.model, plan.critic.config.megatron_cfg, layout, stage).trained
    communicators = sum(size > 1 for size in layout.axes.values()) * (layout.axes != plan.policy.axes)

    def plus(parts: Parts, more: Parts) -> Parts:
        more = more | {"overhead": COMMUNICATOR * communicators + FRAGMENTATION * sum(more.values())}
        return parts | {name: parts.get(name, 0) + size for name, size in more.items()}

    added = {"generation": {}, "refit": {"weights": held["weights"]}}
    phases = {name: plus(parts, added.get(name, held)) for name, parts in policy.phases.items()}
    work = {"gradients": training["gradients"]}
    work["activations"] = max(training["activations"], critic.phases["log-probabilities"]["activations"])
    phases[CRITIC_TRAINING] = plus(policy.phases["log-probabilities"] | {"activations": 0}, held | work)
    on_host = critic.host["offloaded optimizer"] + critic.host["copy for a save"]
    on_host += max(0, critic.host["offloaded activations"] - policy.host["offloaded activations"])
    on_host += 0 if plan.on_gpus else sum(held.values())
    return RankMemory(phases, policy.host | {_ON_HOST: on_host})
