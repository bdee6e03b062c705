"""What the process that test ranks are forked from does once, so that each rank need not."""

import gc
import importlib

from nemo_rl.policy.compat.imports import import_megatron

gc.set_threshold(200_000)
import_megatron()
training = importlib.import_module("tests.support.training")
training.tiny(*training.LEARNING)
importlib.import_module("tests.support.saving")
gc.freeze()
