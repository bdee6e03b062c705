"""A verdict, for people. Nothing is wrapped or cut, so that overrides can be copied."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from nemo_rl.checking.agents import agent_summaries
from nemo_rl.checking.quantised_base import base_summary
from nemo_rl.checking.resources import Resources, decimal_size, size
from nemo_rl.checking.suggestions import Suggestion
from nemo_rl.checking.verdict import Verdict
from nemo_rl.config import Config
from nemo_rl.config.problems import RecipeError
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.secrets import concealed
from nemo_rl.models.lora import Lora, kind_of
from nemo_rl.models.model import Model, has_published_sizes
from nemo_rl.planning.hardware import GIB
from nemo_rl.planning.memory import RankMemory
from nemo_rl.planning.plan import Plan
from nemo_rl.planning.teachers import TeacherPlan
from nemo_rl.planning.timing.step import StepTime

_WIDTH = 116
_POLICY_PARTS = ("weights", "optimizer", "gradients", "teacher", "activations")
_PARTS = (*_POLICY_PARTS, "engine weights", "engine work", "KV cache", "buffers", "overhead")


def paragraphs(verdict: Verdict) -> Iterator[str]:
    """The report's paragraphs. The errors come last, where a terminal shows them."""
    found = verdict.diagnosis
    if found.recipe and found.plan and verdict.resources:
        config = found.recipe.config
        yield _overview(config, found.plan, verdict.resources, [own.summary() for own in verdict.reward_models])
        yield from [_gpu_memory(found.plan, verdict.resources)] if found.plan.on_gpus else ()
        yield _host_memory(verdict.resources)
    if verdict.step_time:
        yield _step_time(verdict.step_time)
    if verdict.data:
        yield "Data\n" + table([(name.replace("_", " "), f"{count:,}") for name, count in verdict.data.items()])
    if verdict.sample:
        yield verdict.sample
    if verdict.suggestions is not None:
        yield from _suggestions(verdict.suggestions, verdict.cost)
    if found.recipe and (inert := found.recipe.inert):
        yield _wrapped(f"Keys with no effect here (--json says why): {', '.join(inert)}")
    yield from (_wrapped(concealed(f"Skipped: {text}")) for text in verdict.skipped)
    yield from (f"warning: {RecipeError([problem], found.origins)}" for problem in verdict.warnings)
    yield from (f"error: {RecipeError([problem], found.origins)}" for problem in found.errors)
    if len(found.errors) > 1 and verdict.fix_for_all:
        yield f"With these overrides the recipe has no error:\n  {shlex.join(verdict.fix_for_all)}"
    counts = {"error": len(found.errors), "warning": len(verdict.warnings), "skipped check": len(verdict.skipped)}
    summary = ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count)
    result = "Passed" if verdict.ok else "Failed" if found.errors else "Incomplete"
    yield f"{result}{': ' * bool(summary)}{summary}."


def _prompt_sharing(policy: PolicyConfig) -> str:
    by_tokens = policy.batching_by_tokens
    if by_tokens is None:
        return "without sequence_packing, the trainer computes a prompt again for each response"
    return f"the trainer computes a prompt once in each micro-batch of {by_tokens.train_mb_tokens:,} tokens"


def _adapter(model: Model, lora: Lora) -> str:
    kinds = sorted({kind_of(module).removeprefix("self_attn.") for module in lora.targets})
    return f"{model.adapter_parameters:,} parameters of rank {lora.rank}, on {', '.join(kinds)}"


def _teacher(planned: TeacherPlan) -> str:
    name, environments = planned.teacher.config.model_name, ", ".join(planned.teacher.environments)
    return f"{name} for {environments}: {planned.model.parameters:,} parameters; {planned.layout.summary()}"


def _overview(config: Config, plan: Plan, resources: Resources, reward_models: list[str]) -> str:
    policy, disk = config.policy, resources.disk
    source = " (sizes that ship with nemo-rl)" * has_published_sizes(policy.model_name)
    stages = ", ".join(str(len(stage)) for stage in plan.policy.stages)
    kind = "GPU" if plan.on_gpus else "CPU"
    rows = {
        "Model": f"{policy.model_name}: {plan.model.parameters:,} parameters{source}",
        "Base": base_summary(config, plan.model),
        "Adapter": plan.model.lora and _adapter(plan.model, plan.model.lora),
        "Policy": f"{plan.policy.ranks} {kind} rank(s): {plan.policy.summary()}; layers {stages}",
        "Teachers": f"\n{'':<13}".join(map(_teacher, plan.teachers)),
        "Critic": plan.critic and plan.critic.summary(),
        "Reward model": f"\n{'':<13}".join(reward_models),
        **(_offline_rows(config) if config.offline else _online_rows(config, plan, resources)),
        "Checkpoints": disk
        and f"{decimal_size(disk.checkpoint)} each, up to {disk.at_once:,} at once; {decimal_size(disk.free)} free",
    }
    return "\n".join(f"{name:<13}{text}" for name, text in rows.items() if text)


def _offline_rows(config: Config) -> dict[str, object]:
    by_tokens, size = config.policy.batching_by_tokens, config.policy.train_global_batch_size
    packed = f", packed into micro-batches of {by_tokens.train_mb_tokens:,} tokens" if by_tokens else ""
    return {"Step": f"{config.algorithm.upper()} on {size:,} {config.row_kind}{packed}"}


def _online_rows(config: Config, plan: Plan, resources: Resources) -> dict[str, object]:
    policy, engines, engine = config.policy, plan.engines, resources.memory.engine
    samples = config.online.num_prompts_per_step * config.online.num_generations_per_prompt
    updates = samples // policy.train_global_batch_size
    sequences = engine.cache_tokens // policy.max_total_sequence_length
    return {
        "Engines": (
            f"{engines.replicas} {policy.generation.backend} replica(s) of {engines.data_parallel_size} engine(s) x "
            f"{engines.engine_ranks} device(s), {'colocated' if plan.colocated else 'on their own devices'}"
        ),
        "Offload": plan.on_gpus and plan.colocated and resources.memory.offload.summary(),
        "Step": f"{samples:,} samples in {updates} update(s); {_prompt_sharing(policy)}",
        "Agents": f"\n{'':<13}".join(agent_summaries(config, plan)),
        "KV cache": f"{engine.cache_tokens:,} tokens an engine, or {sequences:,} full sequences" * plan.on_gpus,
        "Refit": (
            f"{decimal_size(resources.model_bytes)} of weights{' once' * bool(plan.model.lora)}; "
            f"after a step, each engine worker receives {'at most ' * policy.generation.delta_refit.enabled}"
            f"{decimal_size(engine.refit_bytes)}, {decimal_size(engine.refit_bytes * engines.ranks)} in all"
        ),
    }


def _gpu_memory(plan: Plan, resources: Resources) -> str:
    memory, groups = resources.memory, []
    for _, run in groupby(enumerate(memory.stages), key=lambda entry: entry[1].phases["training"]["weights"]):
        indices, ranks = zip(*run, strict=True)
        name = f"stages {indices[0]}-{indices[-1]}" if indices[1:] else f"stage {indices[0]}"
        groups.append((name, max(ranks, key=lambda rank: sum(rank.phases["training"].values()))))
    groups += [("engine", memory.engine_rank)] if memory.engine_rank else []
    parts = [part for part in _PARTS if any(p.get(part) for _, rank in groups for p in rank.phases.values())]
    rows = [("", *parts, "total", "")]
    rows += [row for name, rank in groups for row in _phases(name, rank, parts, resources.gpu.memory)]
    title = f"GPU memory in GiB, on the fullest rank. The {resources.gpu.name} has {size(resources.gpu.memory)}."
    return f"{title}\n{table(rows)}"


def _phases(name: str, rank: RankMemory, parts: Sequence[str], limit: float) -> Iterator[tuple[str, ...]]:
    for index, (phase, sizes) in enumerate(rank.phases.items()):
        cells = (f"{sizes[part] / GIB:.1f}" if sizes.get(part) else "-" for part in parts)
        total = sum(sizes.values())
        yield f"{name * (index == 0):<12} {phase}", *cells, f"{total / GIB:.1f}", "too much" * (total > limit)


def _host_memory(resources: Resources) -> str:
    node = resources.memory.node
    rows = [(part, size(count)) for part, count in (node | {"total": sum(node.values())}).items() if count]
    return f"Host memory on the fullest node, which is taken to have {size(resources.host_memory)}.\n" + table(rows)


def _step_time(time: StepTime) -> str:
    prompt, response = time.lengths.prompt, time.lengths.response
    title = f"Predicted seconds of a step with prompts of {prompt:,} tokens and responses of {response:,}."
    rows = [(phase, f"{seconds:,.2f}") for phase, seconds in (time.phases | {"step": time.seconds}).items()]
    notes = [f"That is {time.tokens_per_second:,.0f} tokens a second, and an MFU of {time.mfu:.1%} in training."]
    notes += [f"Never measured, so extrapolated: {', '.join(time.extrapolated)}."] * bool(time.extrapolated)
    notes += [f"Left out: {', '.join(time.left_out)}."]
    return "\n".join([title, table(rows), *map(_wrapped, notes)])


def _suggestions(suggestions: list[Suggestion], current: float | None) -> Iterator[str]:
    if not suggestions:
        yield "No layout fits this cluster. Add nodes, shorten sequences or micro-batches, or name a larger --gpu."
        return
    yield "Layouts that fit, best first. The cost is the predicted time of one update, in seconds."
    if current is not None:
        yield f"The recipe as it is: cost {current:.3g}"
    for number, entry in enumerate(suggestions, start=1):
        overrides = shlex.join(entry.overrides) or "(the recipe as it is)"
        yield f"{number}. {entry.layout}: cost {entry.seconds:.3g}, {size(entry.peak_memory)} a GPU\n   {overrides}"


def table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
