"""Tiny reward models for a miniature."""

from pathlib import Path

from nemo_rl.checking.rehearsal.changes import CONTEXT, Miniature
from nemo_rl.checking.rehearsal.model import write_config
from nemo_rl.config.paths import locate
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.planning.reward_models import plan_reward_models


def shrink_reward_models(miniature: Miniature, folder: Path, offline: bool) -> None:
    """Each keeps its tokenizer and template if they can be had, and is whole on every rank."""
    for number, planned in enumerate(plan_reward_models(miniature.real, use_published_sizes=True), start=1):
        settings, tiny = planned.config.tokenizer, folder / f"reward_model_{number}"
        if offline and settings.name != "bytes" and not locate(settings.name).is_dir():
            miniature.replaced.append(f"The tokenizer of {settings.name}: a built-in one with a plain chat template.")
            settings = TokenizerConfig(name="bytes")
        with planned.naming_its_keys():
            vocabulary = Tokenizer(settings, None, needs_template=False).size
        description = write_config(miniature, planned.model, vocabulary, [], tiny)
        keys = {
            "model_name": str(tiny),
            "random_init": True,
            "tokenizer": settings.model_dump(),
            "max_model_len": max(planned.model.architecture.context, CONTEXT),
            "megatron_cfg": {},
        } | dict.fromkeys(("hf_config_overrides", "precision", "batch_size"))
        changes = {f"env.{name}.{key}": value for name in planned.environments for key, value in keys.items()}
        miniature.replace(f"{planned.config.model_name}: {description}, whole on each rank.", changes)
