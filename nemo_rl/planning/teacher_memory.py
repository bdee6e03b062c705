"""What distillation adds to a run's memory. Teachers wait on the host, and have the devices one at a time."""

from dataclasses import replace

from nemo_rl.config import Config
from nemo_rl.kernels.tuning import LOGITS_AT_ONCE
from nemo_rl.planning.activations import Pass
from nemo_rl.planning.episodes import micro_batch_tokens, most_generated
from nemo_rl.planning.memory import COMMUNICATOR, FRAGMENTATION, Memory, Parts, RankMemory
from nemo_rl.planning.parameters import Stage
from nemo_rl.planning.plan import Plan, policy_ranks_per_node
from nemo_rl.planning.teachers import TeacherPlan

COMPARED_AT_ONCE = LOGITS_AT_ONCE // 8  # a comparison keeps several float32 values for each logit
_BYTES_A_LOGIT = 40
_OFFLOADED = "offloaded teachers"


def with_teachers(memory: Memory, config: Config, plan: Plan) -> Memory:
    if not plan.teachers:
        return memory
    stages = [_on_stage(stage, config, plan, index) for index, stage in enumerate(memory.stages)]
    per_node = policy_ranks_per_node(config, plan)
    added = {
        _OFFLOADED: per_node * max(stage.host[_OFFLOADED] for stage in stages),
        "teachers' scores": 2 * teacher_bytes_per_step(config, plan),  # the driver has them as results, and as inputs
    }
    return replace(memory, stages=stages, node=memory.node | added)


def _on_stage(alone: RankMemory, config: Config, plan: Plan, stage: int) -> RankMemory:
    layout = plan.policy
    needs = [max(_beside(teacher, stage, len(layout.stages)), key=sum) for teacher in plan.teachers]
    heads, comparing = _comparing(config, plan) if stage == len(layout.stages) - 1 else (0, 0)
    weights, activations = max(needs, key=sum)
    others = {t.layout.summary(): t.layout for t in plan.teachers if t.layout.axes != layout.axes}
    communicators = sum(size > 1 for other in others.values() for name, size in other.axes.items() if name != "DP")

    def plus(parts: Parts, **more: float) -> Parts:
        more["overhead"] = COMMUNICATOR * communicators + FRAGMENTATION * sum(more.values())
        return parts | {name: parts.get(name, 0) + size for name, size in more.items()}

    phases = {}
    for name, parts in alone.phases.items():
        if name == "training":
            idle = alone.phases["log-probabilities"] | {"activations": 0}
            phases["teacher's pass"] = plus(idle, teacher=weights, activations=activations)
        phases[name] = plus(parts, teacher=heads, activations=comparing) if name == "training" else plus(parts)
    return RankMemory(phases, alone.host | {_OFFLOADED: heads + sum(size for size, _ in needs)})


def _comparing(config: Config, plan: Plan) -> tuple[float, float]:
    """What the policy's last stage needs for the divergence: the teachers' heads, and activations."""
    if (over := config.on_policy_distillation.kl_over) == "sampled_token":
        return 0, 0
    model = plan.model.architecture
    tokens = micro_batch_tokens(config, plan, training=True)[0] / plan.policy.context
    vocabulary, chunk = model.vocab_size // plan.policy.tensor, config.policy.logprob_chunk_size
    logits = min(tokens * vocabulary, chunk * vocabulary if chunk else COMPARED_AT_ONCE)
    # The head's gradient comes in slices, which are then joined. The states and their gradient are float32.
    gradients = model.hidden_size * (2 * config.policy.item_bytes * vocabulary + 8 * tokens)
    heads = vocabulary * sum(map(_state_bytes, plan.teachers)) * (over == "vocabulary")
    return heads, gradients + _BYTES_A_LOGIT * logits + tokens * _teacher_bytes_per_token(config, plan)


def teacher_bytes_per_step(config: Config, plan: Plan) -> float:
    """The bytes of the teachers' log-probabilities, or hidden states, for a step of the largest episodes."""
    samples = config.online.num_prompts_per_step * config.online.num_generations_per_prompt
    return samples * most_generated(config) * _teacher_bytes_per_token(config, plan)


def _teacher_bytes_per_token(config: Config, plan: Plan) -> int:
    section = config.on_policy_distillation
    sizes = {"sampled_token": 4, "top_k": 8 * section.topk_logits_k + 4}
    return max((sizes.get(section.kl_over) or _state_bytes(teacher) for teacher in plan.teachers), default=0)


def _state_bytes(planned: TeacherPlan) -> int:
    return planned.model.architecture.hidden_size * planned.teacher.config.item_bytes


def _beside(planned: TeacherPlan, stage: int, stages: int) -> list[tuple[float, float]]:
    """The weights and activations of each of the teacher's stages that shares a rank with this stage of the policy."""
    config, count, needs = planned.teacher.config, len(planned.layout.stages), list[tuple[float, float]]()
    length, by_tokens = config.max_total_sequence_length, config.batching_by_tokens
    tokens = max(length, by_tokens.logprob_mb_tokens) if by_tokens else length * config.logprob_batch_size
    for index in range(stage * count // stages, -(-(stage + 1) * count // stages)):
        weights = Stage.of(planned.model, config.megatron_cfg, planned.layout, index).weight_bytes(config.item_bytes)
        scoring = Pass(planned.model.architecture, config, planned.layout, index, tokens, filters=False)
        needs.append((weights, scoring.without_gradients()))
    return needs
