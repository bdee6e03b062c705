from dataclasses import replace

import torch

from nemo_rl.checkpointing.base import BaseWeights
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.generation.embedded.engine import EmbeddedEngine
from nemo_rl.generation.engine import EngineRank, EngineSpec
from nemo_rl.models.model import read_model
from nemo_rl.models.stored import find_tensors
from tests.support.recipes import on_checkpoint, tiny


def embedded_engine(folder, *overrides, **changes):
    policy = tiny(*on_checkpoint(folder), *overrides).policy
    model = read_model(policy)
    base = BaseWeights(model, find_tensors(str(folder), model), 0, torch.device("cpu"))
    spec = EngineSpec(
        policy.generation,
        model,
        precision="float32",
        on_gpus=False,
        batch_size=32,
        stop_tokens=(),
        tokenizer=Tokenizer(policy.tokenizer, model.architecture.vocab_size).hf,
    )
    engine = EmbeddedEngine(replace(spec, **changes), EngineRank("engine 0"))
    engine._load([(weight.name, base.read(weight)) for weight in model.weights])
    return engine
