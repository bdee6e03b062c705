"""Shipped recipes as `rehearse --device cuda` shrinks them, for single runs on this machine's GPUs."""

import yaml

from nemo_rl.checking.diagnosis import Subject
from nemo_rl.checking.rehearsal.gpus import cluster_keys
from nemo_rl.checking.rehearsal.miniature import shrink
from nemo_rl.checking.rehearsal.passes import layout_keys
from nemo_rl.models.model import read_model
from nemo_rl.planning import engines

GENERATION = "policy.generation"
VLLM = f"{GENERATION}.vllm_cfg"
_PLAIN = dict.fromkeys([engines.TENSOR, engines.PIPELINE, engines.EXPERT], 1) | {
    f"{GENERATION}.colocated.offload_policy": None,
    f"{GENERATION}.colocated.offload_engine": None,
    f"{GENERATION}.max_new_tokens": 24,
    "grpo.max_num_steps": 3,
    "grpo.val_period": 0,
    "grpo.val_at_start": False,
    "grpo.val_at_end": False,
    "checkpointing.enabled": False,
}


def miniature(recipe, folder, changes=None):
    """The path of a recipe with one policy rank and one replica, which share a GPU unless they are colocated."""
    found = Subject(recipe).diagnose()
    small = found.recipe.config.changed(shrink(found.recipe.config, found.plan, folder, True, True).changes)
    small = small.changed(_PLAIN | layout_keys((), read_model(small.policy).architecture, False) | (changes or {}))
    (folder / "recipe.yaml").write_text(yaml.safe_dump(small.changed(cluster_keys(small, 1, 1)).settings()))
    return str(folder / "recipe.yaml")
