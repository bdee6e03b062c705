"""Scoring models on a recipe's validation data, with the engines alone. Each gets the same prompts and seeds."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nemo_rl.algorithms.eval_models import EvalModel
from nemo_rl.algorithms.eval_records import EvalFolder
from nemo_rl.checkpointing.changes import check_adapter, stored_model
from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.checkpointing.model_files import check_model_files
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.models.model import Model
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.spec import PolicySpec
from nemo_rl.rollout.inputs import Inputs, read_inputs
from nemo_rl.rollout.prompt_scores import PromptScores
from nemo_rl.rollout.validation import Validator
from nemo_rl.runtime.specs import policy_spec
from nemo_rl.runtime.start import Runtime, run
from nemo_rl.tracking.phases import in_phase, phase
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class _EngineStart:
    """Models that take turns on the same engines."""

    plan: Plan
    spec: PolicySpec
    models: list[EvalModel]


def evaluate(config: Config, plan: Plan, models: Sequence[EvalModel]) -> tuple[dict[str, PromptScores], Path]:
    """The scores by model, and the folder that holds them with the responses."""
    kwargs = {k: v for k, v in (config.policy.generation.vllm_kwargs or {}).items() if k != "speculative_config"}
    config = config.changed({"policy.generation.vllm_kwargs": kwargs})  # drafts change no distribution
    starts = _engine_starts(config, plan, models)
    with ExitStack() as closing:
        with phase("reading the data and the tokenizer"):
            inputs = read_inputs(config, plan.model, closing, trains=False)
        if not inputs.validation:
            remedy = "Set it, or data.train.split_validation_size."
            raise refuse("data.validation", "There is no validation data.", remedy)
        folder = EvalFolder(config, inputs, compares=len(models) > 1)
        scores: dict[str, PromptScores] = {}
        for start in starts:
            scores |= run(config, start.plan, folder.path, partial(_score, start, inputs, folder))
    scores = {model.name: scores[model.name] for model in models}
    folder.write_comparison(scores)
    return scores, folder.path


async def _score(start: _EngineStart, inputs: Inputs, folder: EvalFolder, runtime: Runtime) -> dict[str, PromptScores]:
    config = runtime.config
    engine = replace(inputs.engine_spec(config, start.plan), replay_kinds=())  # nothing is trained
    standalone = await runtime.start_engines(engine, start.spec, start.models[0].tensors)
    await inputs.start(runtime)
    validator = Validator.of(config, inputs, standalone.engines, Timer())
    ks = range(1, config.online.val_num_generations_per_prompt + 1)
    scores: dict[str, PromptScores] = {}
    for model in start.models:
        if scores:
            await standalone.load(model.tensors)
        groups = await in_phase(f"scoring {model.weights(config)}", validator.generate())
        scores[model.name] = PromptScores.of(groups, inputs.overlong_validation, ks)
        folder.write_model(model, groups, scores[model.name])
    return scores


def _engine_starts(config: Config, plan: Plan, models: Sequence[EvalModel]) -> list[_EngineStart]:
    """Only a checkpoint with another architecture, such as another RoPE scaling, needs new engines."""
    described = {model: _stored(config, plan, model.checkpoint) if model.checkpoint else plan.model for model in models}
    starts = []
    while described:
        first = next(iter(described.values()))
        alike = [model for model, own in described.items() if own.architecture == first.architecture]
        described = {model: own for model, own in described.items() if model not in alike}
        own_plan = replace(plan, model=replace(plan.model, hf_config=first.hf_config))
        has_base = any(not model.checkpoint for model in alike)
        needs_no_files = {} if has_base or plan.model.lora else {"policy.random_init": True}
        spec = policy_spec(config.changed(needs_no_files), own_plan, resumes=not has_base)
        starts.append(_EngineStart(own_plan, spec, alike))
    return starts


def _stored(config: Config, plan: Plan, checkpoint: Checkpoint) -> Model:
    """Checks what the driver can, so that a wrong checkpoint is refused before any model is scored."""
    remedy = "Use the recipe that trained it."
    StoredTensors(checkpoint.tensors)
    check_model_files(checkpoint)
    check_adapter(checkpoint, plan.model, remedy)
    stored = stored_model(checkpoint, config.policy.generation.backend, plan.model.family)
    if stored.weights != plan.model.weights:
        raise refuse("policy.model_name", f"{checkpoint.folder} holds another model.", remedy)
    return stored
