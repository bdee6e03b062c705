"""The checks on an adapter's checkpoint that is named as a model."""

import torch

from nemo_rl.checkpointing.adapted import AdaptedWeights, check_base_fingerprint, fingerprinted_weight
from nemo_rl.checkpointing.base import adapters_base
from nemo_rl.checkpointing.checkpoint import Checkpoint
from nemo_rl.checkpointing.merging import AdapterBase, share_kept
from nemo_rl.checkpointing.tensors import StoredTensors
from nemo_rl.config.problems import refuse
from nemo_rl.models.model import Model
from nemo_rl.models.saved import AdapterFiles

_ENOUGH_KEPT = 0.9  # the share of an adapter's change that must survive a merge


def check_earlier_adapter(files: object, model: Model, precision: str) -> None:
    """Refuses another base than the adapter's, and a merge that rounding would mostly undo. Other files pass."""
    if not isinstance(files, AdapterFiles) or precision in files.checked_for:
        return
    saved, base = files.saved, adapters_base(files, model)
    stored = StoredTensors(saved.index.parent)
    check_base_fingerprint(stored, base.read(fingerprinted_weight(base.model))[0])
    if files.is_merged and "bfloat16" in (precision, saved.settings["policy.precision"]):
        rounded = AdapterBase(Checkpoint(saved.folder), None).merged_modules(base.model)
        adapted = AdaptedWeights(base, lambda factor: stored.read(factor.name), torch.bfloat16)
        was_rounded = saved.settings["policy.precision"] == "bfloat16"
        if (kept := share_kept(adapted, False, rounded if was_rounded else frozenset())) < _ENOUGH_KEPT:
            raise refuse(
                "policy.model_name",
                f"{saved.folder} holds an adapter, and only {kept:.0%} of its change would survive a bfloat16 merge.",
                "Go on with that adapter by using the same policy.megatron_cfg.peft, "
                "or merge it as it is with `nemo-rl export --merged --lossy`.",
            )
    files.checked_for.add(precision)
