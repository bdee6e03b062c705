"""Checking that a training recipe can be served."""

import logging

from nemo_rl.config import Config
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.megatron import INDEXER_LOSS
from nemo_rl.models.targets import PEFT

logger = logging.getLogger(__name__)


def check_recipe(config: Config) -> None:
    peft = config.policy.megatron_cfg.peft
    if not peft.enabled:
        raise refuse(f"{PEFT}.enabled", "A server trains only LoRA adapters.", "Set it to true, or use a LoRA recipe.")
    if peft.restore_from:
        raise refuse(f"{PEFT}.restore_from", "Each client of a server starts its own adapter.", "Remove it.")
    if config.policy.megatron_cfg.indexer_loss_coeff:
        cause = "Refused: clients give their own losses, and none of those trains an indexer."
        raise refuse(INDEXER_LOSS, cause, f"Set it to 0, and leave the indexer out of {PEFT}.target_modules.")
    if config.checkpointing.resume_from:
        raise refuse("checkpointing.resume_from", "Each client of a server starts its own adapter.", "Remove it.")
    logger.info(
        "Clients run their own loops, so the recipe's data, rewards, loss, optimizer, sampling, loggers and restarts "
        "have no effect here (docs/lora.md says which keys do)."
    )
    if config.policy.router_replay.enabled:
        logger.warning("policy.router_replay has no effect here: the SDK carries no routed experts to the trainer.")
    if config.policy.indexer_replay.enabled:
        logger.warning("policy.indexer_replay has no effect here: the SDK carries no selected keys to the trainer.")
