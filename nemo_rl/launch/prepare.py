"""Fetching what a job needs while there is a network, and verifying it."""

import hashlib
import logging
import pkgutil
import re
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from nemo_rl.algorithms.distillation import find_teachers
from nemo_rl.checkpointing.peft import find_adapter
from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.offline_inputs import read_offline_inputs
from nemo_rl.data.tokenizer_files import load_tokenizer
from nemo_rl.errors import UserError
from nemo_rl.launch.container import read_mounts
from nemo_rl.launch.site import Site
from nemo_rl.models.eagle import fetch_draft
from nemo_rl.models.model import Model
from nemo_rl.models.saved import INDEX
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.critic import naming_critics_keys
from nemo_rl.planning.plan import make_plan
from nemo_rl.planning.reward_models import plan_reward_models
from nemo_rl.rollout.inputs import read_inputs

logger = logging.getLogger(__name__)

_READERS = 4  # a login node is shared
_REINSTALL = "  Run `uv sync --locked`, or install nemo-rl again."


def check_environment(config: Config, site: Site) -> None:
    if site.container:
        if site.container.startswith(("/", ".")) and not Path(site.container).is_file():
            raise UserError(f"There is no container image {site.container}.\n  Make it with `enroot import`.")
        sources = (mount.source for mount in read_mounts(site.mounts, Path()))
        if missing := [source for source in sources if source and not source.exists()]:
            raise UserError(f"{missing[0]} is to be mounted, and does not exist.\n  Make it, or correct the mounts.")
        logger.info("environment  %s, which is first opened by the job", site.container)
        return
    if site.python and site.python != sys.executable:
        raise UserError(f"The site's jobs run {site.python}, and this is {sys.executable}.\n  Run that one's nemo-rl.")
    if wrong := unmet(metadata.requires("nemo-rl") or ()):
        raise UserError(f"The environment in {sys.prefix} lacks {', '.join(wrong)}.\n{_REINSTALL}")
    from nemo_rl.policy.compat.imports import import_megatron

    engines = [] if config.offline else [config.policy.generation.engine.class_path]
    for worker in ("nemo_rl.policy.trainer:Trainer", *engines):
        try:
            import_megatron()
            pkgutil.resolve_name(worker)
        except Exception as error:  # a broken installation fails in any way
            raise UserError(f"{worker} cannot be imported: {type(error).__name__}: {error}\n{_REINSTALL}") from None
    imported = f"and {config.policy.generation.backend} import" if engines else "imports"
    logger.info("environment  %s: the trainer %s", sys.prefix, imported)


def unmet(requirements: Iterable[str]) -> list[str]:
    wrong = []
    for wanted in map(Requirement, requirements):
        found = next(iter(metadata.distributions(name=wanted.name)), None)
        is_met = found is not None and wanted.specifier.contains(found.version, prereleases=True)
        if not is_met and (wanted.marker is None or wanted.marker.evaluate({"extra": ""})):
            wrong.append(f"{wanted} (it has {found.version if found else 'none'})")
    return wrong


def fetch_inputs(config: Config, model: Model, checksums: bool) -> None:
    """The data comes first, since weights take hours and a mistake in the data shows in seconds."""
    policy = config.policy
    _fetch_rows(config, model) if config.offline else _fetch_for_rollouts(config, model, checksums)
    if model.lora and (name := policy.megatron_cfg.peft.restore_from):
        logger.info("adapter      %s", find_adapter(name, model).parent)
    if policy.random_init:
        logger.info("weights      none are needed (policy.random_init)")
        return
    tensors = find_tensors(policy.model_name, model, policy.mtp_layers_needed)
    logger.info("weights      %s", _verified(tensors, checksums))


def _fetch_rows(config: Config, model: Model) -> None:
    inputs = read_offline_inputs(config, model)
    logger.info("tokenizer    %s", config.policy.tokenizer.name)
    logger.info("data         %d rows, and %d for validation", len(inputs.stream.rows), len(inputs.validation))


def _fetch_for_rollouts(config: Config, model: Model, checksums: bool) -> None:
    with ExitStack() as closing:
        inputs = read_inputs(config, model, closing)
    logger.info("tokenizer    %s", config.policy.tokenizer.name)
    held_out = len(inputs.validation) + len(inputs.overlong_validation)
    logger.info("data         %d prompts, and %d for validation", len(inputs.examples), held_out)
    logger.info("rewards      %s", ", ".join(inputs.environments))
    if draft := config.policy.generation.draft_model:
        logger.info("draft        %s", fetch_draft(draft))
    plan = make_plan(config, model=model)
    distillation = find_teachers(config, plan, inputs.tokenizer)
    for planned, spec in zip(plan.teachers, distillation.teachers if distillation else (), strict=True):
        with planned.teacher.naming_its_keys():
            weights = _verified(spec.files, checksums) if spec.files else "random weights"
        logger.info("teacher      %s, with the policy's tokenizer: %s", spec.config.model_name, weights)
    for scorer in plan_reward_models(config):
        with scorer.naming_its_keys():
            logger.info("reward model %s", _fetched(scorer.config, scorer.model, checksums))
    if (critic := plan.critic) and critic.config.model_name != config.policy.model_name:
        with naming_critics_keys():
            logger.info("critic       %s", _fetched(critic.config, critic.model, checksums))


def _fetched(settings: PolicyConfig, model: Model, checksums: bool) -> str:
    if settings.random_init:
        return f"{settings.model_name}: random weights"
    load_tokenizer(settings.tokenizer, model.architecture.vocab_size)
    return f"{settings.model_name}: {_verified(find_tensors(settings.model_name, model), checksums)}"


def _verified(tensors: dict[str, Path], checksums: bool) -> str:
    files = sorted(set(tensors.values()))
    if index := next((file for file in files if file.name == INDEX), None):
        return f"{len(tensors)} tensors, of the checkpoint {index.parents[3]}; each is verified as it is read"
    size = sum(file.stat().st_size for file in files) / 1e9
    matched = verify_checksums(files) if checksums else 0
    return f"{len(tensors)} tensors, {size:.2f} GB; SHA-256 matched for {matched} of {len(files)} files"


def verify_checksums(files: Iterable[Path]) -> int:
    """Verifies the files that the Hub's cache names by their SHA-256, and returns how many those are."""

    def matches(blob: Path) -> bool:
        with blob.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == blob.name

    blobs = [blob for file in files if re.fullmatch(r"[0-9a-f]{64}", (blob := file.resolve()).name)]
    with ThreadPoolExecutor(_READERS) as pool:
        damaged = [str(blob) for blob, whole in zip(blobs, pool.map(matches, blobs), strict=True) if not whole]
    if damaged:
        cause = f"These downloads are damaged: {' '.join(damaged)}"
        raise refuse("policy.model_name", cause, "Delete them, and run this again.")
    return len(blobs)
