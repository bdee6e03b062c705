"""Scoring a model or a checkpoint on a recipe's validation data, with the engines alone."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from nemo_rl.checkpointing.changes import check_adapter, stored_model
from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.checkpointing.model_files import check_model_files
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.planning.plan import Plan
from nemo_rl.rollout.inputs import read_inputs
from nemo_rl.rollout.rollouts import questions_and_answers
from nemo_rl.rollout.validation import Validation, Validator
from nemo_rl.runtime.specs import policy_spec
from nemo_rl.runtime.start import Runtime, run
from nemo_rl.tracking.metrics import FORMAT_VERSION, Metrics
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import new_launch_folder, write_samples

logger = logging.getLogger(__name__)


def evaluate(config: Config, plan: Plan, checkpoint: Checkpoint | None) -> tuple[Metrics, Path]:
    """The scores, and the folder that holds them with the responses."""
    if checkpoint:
        StoredTensors(checkpoint.tensors)
        check_model_files(checkpoint)
        check_adapter(checkpoint, plan.model, "Use the recipe that trained it.")
        stored = stored_model(checkpoint, config.policy.generation.backend, plan.model.family)
        if stored.weights != plan.model.weights:
            raise refuse(
                "policy.model_name", f"{checkpoint.folder} holds another model.", "Use the recipe that trained it."
            )
        plan = replace(plan, model=replace(plan.model, hf_config=stored.hf_config))
    elif config.policy.random_init and not (plan.model.lora and config.policy.megatron_cfg.peft.restore_from):
        remedy = "Name a checkpoint with --checkpoint. For the weights in policy.model_name, set this to false."
        raise refuse("policy.random_init", "There are no stored weights to score.", remedy)
    # Drafts change no distribution, and a checkpoint of a whole model needs no base.
    needs_no_base = {"policy.random_init": True} if checkpoint and not plan.model.lora else {}
    kwargs = {k: v for k, v in (config.policy.generation.vllm_kwargs or {}).items() if k != "speculative_config"}
    config = config.changed(needs_no_base | {"policy.generation.vllm_kwargs": kwargs})
    spec = policy_spec(config, plan, resumes=checkpoint is not None)

    with ExitStack() as closing:
        inputs = read_inputs(config, plan.model, closing, trains=False)
        if not inputs.validation:
            raise refuse(
                "data.validation", "There is no validation data.", "Set it, or data.train.split_validation_size."
            )
        folder = new_launch_folder(Path(config.logger.log_dir).expanduser(), "eval")

        async def validate(runtime: Runtime) -> Validation:
            tensors = checkpoint.tensors if checkpoint else None
            engines = await runtime.start_engines(inputs.engine_spec(config, plan), spec, tensors)
            return await Validator.of(config, inputs, engines, Timer()).run()

        validation = run(config, plan, folder, validate)

    scores = _scores(validation, config.grpo.val_num_generations_per_prompt)
    write_samples(folder / "responses.jsonl", questions_and_answers(validation.groups))
    scored = str(checkpoint.folder) if checkpoint else config.settings()["policy"]["model_name"]
    record = {**scores, "weights": scored, "format_version": FORMAT_VERSION}
    (folder / "scores.json").write_text(json.dumps(record, indent=2))
    logger.info("The scores of %s:", scored)
    return scores, folder


def _scores(validation: Validation, k: int) -> Metrics:
    groups, metrics = validation.groups, validation.metrics
    names = {"reward": f"mean@{k}", "accuracy": "accuracy", "pass_k": f"pass@{k}"}
    return {
        "prompts": len(groups),
        "dropped_prompts": metrics["dropped_prompts"],
        **{name: metrics[metric] for metric, name in names.items() if metric in metrics},
        "avg_length": metrics["avg_length"],
        "truncation_rate": fmean(trajectory.truncated for group in groups for trajectory in group.trajectories),
        "all_equal_rate": fmean(len(set(group.rewards)) <= 1 for group in groups),
        "verifier_failures": metrics["verifier_failures"],
    }
