"""Scoring a model or a checkpoint on a recipe's validation data, with the engines alone."""

import asyncio
import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from nemo_rl.algorithms.inputs import read_inputs
from nemo_rl.algorithms.rollouts import Group, questions_and_answers
from nemo_rl.algorithms.setup import connect, engine_spec, validator_of
from nemo_rl.algorithms.validation import validation_metrics
from nemo_rl.checkpointing.changes import stored_model
from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.distributed.placement import reserve
from nemo_rl.distributed.runtime import ray_runtime
from nemo_rl.distributed.workers import Supervisor
from nemo_rl.generation.group import Engines
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.group import start_ranks
from nemo_rl.tracking.sinks import FORMAT_VERSION, Metrics
from nemo_rl.tracking.timer import Timer
from nemo_rl.tracking.tracker import new_launch_folder, write_samples

_READER = "nemo_rl.policy.stored_weights:StoredWeights"


def evaluate(config: Config, plan: Plan, checkpoint: Checkpoint | None) -> tuple[Metrics, Path]:
    """The scores, and the folder that holds them with the responses."""
    if checkpoint:
        StoredTensors(checkpoint.tensors)
        stored = stored_model(checkpoint, config.policy.generation.backend)
        if stored.weights != plan.model.weights:
            raise refuse(
                "policy.model_name", f"{checkpoint.folder} holds another model.", "Use the recipe that trained it."
            )
        plan = replace(plan, model=replace(plan.model, hf_config=stored.hf_config))
    elif config.policy.random_init:
        raise refuse("policy.random_init", "There are no stored weights to score.", "Name some with --checkpoint.")
    source = checkpoint.tensors if checkpoint else find_tensors(config.policy.model_name, plan.model)

    with ExitStack() as closing:
        inputs = read_inputs(config, plan.model, closing)
        if not inputs.validation:
            raise refuse(
                "data.validation", "There is no validation data.", "Set it, or data.train.split_validation_size."
            )
        folder = new_launch_folder(Path(config.logger.log_dir).expanduser(), "eval")

        async def run(supervisor: Supervisor) -> list[Group]:
            devices = (await reserve(config.cluster, plan.devices))[-plan.engines.ranks :]
            engines = await Engines.start(supervisor, engine_spec(config, plan, inputs), plan.engines, devices)
            readers, _ = await start_ranks(supervisor, "weight reader", _READER, (plan.model, source), devices, {})
            await (await connect(config, plan, readers, engines, store=None)).send(version=0)
            await engines.wake()
            return await validator_of(config, inputs, engines, Timer()).run()

        with ray_runtime(config.cluster):
            groups = asyncio.run(Supervisor(folder / "workers", config.cluster.timeout_s).supervise(run))

    scores = _scores(groups, config.grpo.val_num_generations_per_prompt)
    write_samples(folder / "responses.jsonl", questions_and_answers(groups))
    (folder / "scores.json").write_text(json.dumps(scores | {"format_version": FORMAT_VERSION}, indent=2))
    return scores, folder


def _scores(groups: list[Group], k: int) -> Metrics:
    metrics = validation_metrics(groups)
    return {
        "prompts": len(groups),
        f"mean@{k}": metrics["accuracy"],
        f"pass@{k}": metrics["pass_k"],
        "avg_length": metrics["avg_length"],
        "truncation_rate": fmean(trajectory.truncated for group in groups for trajectory in group.trajectories),
        "all_equal_rate": fmean(len(set(group.rewards)) <= 1 for group in groups),
        "verifier_failures": metrics["verifier_failures"],
    }
