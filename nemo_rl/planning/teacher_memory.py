"""What distillation adds to a run's memory. Teachers wait on the host, and have the devices one at a time."""

from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.planning.activations import LOGITS_AT_ONCE, Pass
from nemo_rl.planning.holdings import Stage
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.teachers import TeacherPlan

COMPARED_AT_ONCE = LOGITS_AT_ONCE // 8  # a comparison keeps several float32 values for each logit
_BYTES_A_LOGIT = 40


@dataclass(frozen=True)
class TeacherMemory:
    """Bytes, on the fullest rank of one of the policy's stages."""

    weights: float  # of the teacher that needs the most while it scores
    activations: float
    parked: float  # all teachers, on the host
    heads: float  # on the device while the policy trains
    comparing: float  # the activations that the divergence adds to training
    communicators: int


def teacher_memory(config: Config, plan: Plan, stage: int, tokens: int) -> TeacherMemory:
    """`tokens` are those of a micro-batch of training."""
    layout, over = plan.policy, config.on_policy_distillation.kl_over
    needs = [max(_beside(own, stage, len(layout.stages)), key=sum) for own in plan.teachers]
    heads = comparing = 0.0
    if plan.teachers and over != "sampled_token" and stage == len(layout.stages) - 1:
        model, rows = plan.model.architecture, tokens / layout.context
        vocabulary, chunk = model.vocab_size // layout.tensor, config.policy.logprob_chunk_size
        logits = min(rows * vocabulary, chunk * vocabulary if chunk else COMPARED_AT_ONCE)
        # The head's gradient comes in slices, which are then joined. The states and theirs are float32.
        comparing = model.hidden_size * (2 * config.policy.item_bytes * vocabulary + 8 * rows)
        comparing += _BYTES_A_LOGIT * logits + rows * _lesson_bytes(config, plan)
        heads = vocabulary * sum(map(_state_bytes, plan.teachers)) * (over == "vocabulary")
    weights, activations = max(needs, key=sum, default=(0.0, 0.0))
    axes = sum(size > 1 for own in plan.teachers for name, size in own.layout.axes.items() if name != "DP")
    return TeacherMemory(weights, activations, heads + sum(own for own, _ in needs), heads, comparing, axes)


def step_lesson_bytes(config: Config, plan: Plan) -> float:
    """What the teachers hand to the policy in a step of full responses."""
    grpo, policy = config.grpo, config.policy
    written = min(policy.generation.max_new_tokens * grpo.max_rollout_turns, policy.max_total_sequence_length)
    return grpo.num_prompts_per_step * grpo.num_generations_per_prompt * written * _lesson_bytes(config, plan)


def _lesson_bytes(config: Config, plan: Plan) -> int:
    """For one token."""
    section = config.on_policy_distillation
    sizes = {"sampled_token": 4, "top_k": 8 * section.topk_logits_k + 4}
    return max((sizes.get(section.kl_over) or _state_bytes(own) for own in plan.teachers), default=0)


def _state_bytes(own: TeacherPlan) -> int:
    return own.model.architecture.hidden_size * own.teacher.config.item_bytes


def _beside(own: TeacherPlan, stage: int, stages: int) -> list[tuple[float, float]]:
    """The weights and activations of each of its stages that shares a rank with that stage of the policy."""
    config, count, needs = own.teacher.config, len(own.layout.stages), list[tuple[float, float]]()
    length, by_tokens = config.max_total_sequence_length, config.batching_by_tokens
    tokens = max(length, by_tokens.logprob_mb_tokens) if by_tokens else length * config.logprob_batch_size
    for index in range(stage * count // stages, -(-(stage + 1) * count // stages)):
        parameters = Stage.of(own.model, config.megatron_cfg, own.layout, index).parameters
        weights = sum(parameter.size * (4 if parameter.float32 else config.item_bytes) for parameter in parameters)
        scoring = Pass(own.model.architecture, config, own.layout, index, tokens, filters=False)
        needs.append((weights, scoring.without_gradients()))
    return needs
