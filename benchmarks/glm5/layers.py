"""Our layer and transformers', with the same bfloat16 weights, 32 experts, and a frozen router and indexer."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from nemo_rl.config import load_config
from nemo_rl.config.paths import locate
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.model import describe
from nemo_rl.policy.layers.decoder import DecoderLayer, LayerBuilder
from nemo_rl.policy.layers.mesh import Mesh
from nemo_rl.policy.layers.tokens import TokenBatch
from nemo_rl.records.micro_batch import MicroBatch, Segment

ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 32, "num_experts_per_tok": 8}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Layers:
    shape: Architecture
    ours: DecoderLayer
    transformers: nn.Module

    def batch(self, tokens: int) -> TokenBatch:
        """A micro-batch of one sequence."""
        positions, none = np.arange(tokens, dtype=np.int32), np.zeros(0, np.int64)
        micro_batch = MicroBatch(positions, positions, (Segment(0, tokens),), none, positions[:0], none, (), {})
        return TokenBatch(micro_batch, self.shape.rope, Mesh(), DEVICE)


def build_layers() -> Layers:
    name = "mini" if DEVICE.type == "cuda" else "tiny"
    stored = json.loads(locate(f"examples/models/glm5.2-{name}/config.json").read_text()) | {"indexer_types": ["full"]}
    model = describe(HfConfig(stored, ONE_LAYER | {"vocab_size": 8}), "transformers", {})
    with DEVICE:
        peer = AutoModel.from_config(AutoConfig.for_model(**model.hf_config), dtype=torch.bfloat16).train()
    peer.norm = nn.Identity()
    peer.embed_tokens.requires_grad_(False)
    config = load_config("grpo-glm5.2-mini-1n1g-megatron", ["policy.megatron_cfg.activation_checkpointing=false"])
    builder = LayerBuilder(model.architecture, config.policy.megatron_cfg, Mesh(), torch.bfloat16, DEVICE)
    ours, theirs = builder.build(DecoderLayer, builder, 0), peer.layers[0].state_dict()
    for name, parameter in ours.named_parameters():
        sources = [w.name.removeprefix("model.layers.0.") for w in model.weights if w.parameter == name]
        sources = [name.removesuffix(".weight")] if ".experts." in name else sources
        parameter.data.copy_(torch.cat([theirs[source] for source in sources]))
    for name, parameter in [*ours.named_parameters(), *peer.layers.named_parameters()]:
        parameter.requires_grad_("indexer" not in name and "mlp.gate." not in name)
    return Layers(model.architecture, ours, peer)
