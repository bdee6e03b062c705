"""What the process that test ranks are forked from does once, so that each rank need not."""

import gc
import importlib

from nemo_rl.policy.compat.imports import import_megatron

gc.set_threshold(200_000)
import_megatron()
training = importlib.import_module("tests.support.training")
training.tiny(*training.LEARNING)
importlib.import_module("tests.support.saving")
importlib.import_module("tests.support.one_process")
importlib.import_module("nemo_rl.generation.embedded.engine")
importlib.import_module("transformers.models.glm_moe_dsa.modeling_glm_moe_dsa")
gc.freeze()
