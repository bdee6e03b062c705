from dataclasses import replace

from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.generation.embedded.engine import EmbeddedEngine
from nemo_rl.generation.engine import EngineSpec, Seat
from nemo_rl.models.model import read_model
from tests.support.models import read_tensors
from tests.support.recipes import on_checkpoint, tiny


def embedded_engine(folder, *overrides, **changes):
    policy = tiny(*on_checkpoint(folder), *overrides).policy
    model, tensors = read_model(policy), read_tensors(folder)
    spec = EngineSpec(
        policy.generation,
        model,
        "float32",
        False,
        32,
        (),
        Tokenizer(policy.tokenizer, model.architecture.vocab_size).hf,
    )
    engine = EmbeddedEngine(replace(spec, **changes), Seat("engine 0"))
    engine._load([(weight.name, tensors[weight.name]) for weight in model.weights])
    return engine
