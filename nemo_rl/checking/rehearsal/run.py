"""Running the miniature through the real loop, and saying what that showed."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_rl.algorithms.train import train
from nemo_rl.checking.rehearsal.gpus import Launch, cluster_keys, exercised, gpus_at_hand
from nemo_rl.checking.rehearsal.miniature import shrink
from nemo_rl.checking.rehearsal.passes import RANKS, launch_keys
from nemo_rl.checking.rehearsal.report import features_proved, proved, unproved
from nemo_rl.checkpointing.export import export, export_adapter
from nemo_rl.checkpointing.peft import can_be_read_back, find_adapter
from nemo_rl.checkpointing.store import find_checkpoint
from nemo_rl.config import Config
from nemo_rl.config.problems import RecipeError
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.hub import Unavailable
from nemo_rl.models.model import read_model
from nemo_rl.models.saved import BASE_PRECISION
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.critic import read_critic
from nemo_rl.planning.plan import Plan, make_plan
from nemo_rl.planning.teachers import teachers_of

logger = logging.getLogger(__name__)

STEPS = 2  # in each pass
_NO_GRADIENT = {
    "prompts": "the loss masks every token, or each group's rewards are equal.\n"
    "  Look at grpo.reward_scaling, grpo.advantage_clip_* and the importance sampling bounds.",
    "conversations": "no token is trained.\n  `nemo-rl check --data` shows a row with its trained tokens.",
    "pairs": "the loss has no weight, or the two sides of each pair have the same tokens.\n"
    "  `nemo-rl check --data` shows a pair as the model sees it.",
}


def rehearse(config: Config, plan: Plan, offline: bool, keep: Path | None, on_gpus: bool = False) -> str:
    """A temporary folder outlives a run that fails, whose message may name a log in it."""
    if keep and keep.exists() and (not keep.is_dir() or any(keep.iterdir())):
        raise UserError(f"--keep {keep}: it exists and is not empty.\n  Name a new folder.")
    gpus = gpus_at_hand(plan) if on_gpus else []
    folder = keep.resolve() if keep else Path(tempfile.mkdtemp(prefix="nemo-rl-rehearsal-"))
    is_kept = keep is not None
    try:
        return _rehearse(config, plan, offline, folder, gpus)
    except RunError as error:
        is_kept = True
        raise RunError(f"The rehearsal failed. {error}\n  Its files are in {folder}") from None
    except Unavailable as error:
        raise RecipeError(replace(p, remedy=f"{p.remedy} Or use --offline.") for p in error.problems) from None
    finally:
        if not is_kept:
            shutil.rmtree(folder)


def _rehearse(config: Config, plan: Plan, offline: bool, folder: Path, gpus: list[str]) -> str:
    miniature = shrink(config, plan, folder, offline, bool(gpus))
    tiny = config.changed(miniature.changes)
    launches = list(launches_of(plan, tiny, len(gpus)))
    model = launches[0][1].model
    layouts = [launched.policy.summary() for _, launched in launches]
    of_teachers = [teacher.layout.summary() for _, launched in launches for teacher in launched.teachers]
    for number, (settings, launched) in enumerate(launches, start=1):
        logger.info("\nPass %d of %d: %s", number, len(launches), launched.policy.summary())
        if gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[: settings.cluster.gpus_per_node])
        train(settings, launched)
        steps = _checked_steps(tiny, number * STEPS)

    checkpoint = replace(find_checkpoint(folder / "checkpoints"), model_family=model.family)
    export(checkpoint, folder / "export", file_bytes=1 << 30, lossy=True)  # only its names and shapes are read back
    if model.lora:
        export_adapter(checkpoint, folder / "adapter")
    if model.lora and can_be_read_back(model):
        find_adapter(str(folder / "adapter"), model)
    exported = tiny.changed({"policy.model_name": str(folder / "export"), BASE_PRECISION: None}).policy
    tensors = find_tensors(exported.model_name, read_model(exported), exported.megatron_cfg.mtp_num_layers)
    left_to = "Only GPUs can show" if plan.on_gpus and not gpus else "Only the real run can show"
    sections = {
        "Proved": [*proved(tiny, steps, layouts, len(tensors)), *features_proved(tiny, model, of_teachers)],
        "Replaced": miniature.replaced,
        left_to: list(unproved(config, tiny, plan, bool(gpus))),
    }
    parts = ("\n  - ".join([f"{title}:", *lines]) for title, lines in sections.items())
    table = [exercised((config, plan), launches)] if gpus else []
    return "\n\n".join([*parts, *table, "The rehearsal passed."])


def launches_of(plan: Plan, tiny: Config, gpus: int) -> Iterator[Launch]:
    """The miniature's launches. Each resumes where the last has stopped."""
    model, teachers = read_model(tiny.policy), [teacher.read().architecture for teacher in teachers_of(tiny)]
    others = [*teachers, *(critic.architecture for critic in [read_critic(tiny)] if critic)]
    for number, keys in enumerate(launch_keys(plan, model.architecture, others, tiny.cluster.in_process), start=1):
        keys |= cluster_keys(tiny, keys[RANKS], gpus) if gpus else {}
        config = tiny.changed(keys | {"grpo.max_num_steps": number * STEPS})
        yield config, make_plan(config, model=model)


def _checked_steps(config: Config, count: int) -> list[dict[str, Any]]:
    """The steps' metrics. The run itself would have stopped on any refit or log-probability that was wrong."""
    logs = Path(config.logger.log_dir)
    rows = map(json.loads, (logs / "metrics.jsonl").read_text().splitlines())
    steps = [row for row in rows if "train/loss" in row]
    if [row["step"] for row in steps] != list(range(1, count + 1)) or any(logs.glob("exp_*/earlier_metrics.jsonl")):
        raise RunError(f"The run did not go on from its checkpoint to step {count}.")
    if idle := [row["step"] for row in steps if not row["train/grad_norm"]]:
        raise RunError(f"Step {idle[0]} had a gradient of 0: {_NO_GRADIENT[config.row_kind]}")
    return steps
