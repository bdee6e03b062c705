"""transformers' language model for a config, without a vision tower."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_MODELS

from nemo_rl.models.families import unknown_to
from nemo_rl.models.model import Model


def language_model(model: Model, dtype: torch.dtype) -> Any:
    kind = str(model.hf_config.get("model_type"))
    if model.family and kind not in CAUSAL_MODELS:
        raise unknown_to("transformers", kind)
    config = AutoConfig.for_model(**model.hf_config)
    if kind not in CAUSAL_MODELS:
        return _WithHead(AutoModel.from_config(config.get_text_config(), dtype=dtype), dtype)
    built = AutoModelForCausalLM.from_config(config, dtype=dtype)
    built.tie_weights()
    return built


class _WithHead(nn.Module):
    """For GLM-5.3-Flash, whose head transformers has only together with the vision tower."""

    def __init__(self, decoder: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.config = decoder, decoder.config
        self.lm_head = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False, dtype=dtype)

    @property
    def device(self) -> torch.device:
        return self.lm_head.weight.device

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, cache: Any, use_cache: bool, logits_to_keep: int
    ) -> CausalLMOutput:
        hidden = self.model(ids, mask, positions, cache, use_cache=use_cache).last_hidden_state
        return CausalLMOutput(logits=self.lm_head(hidden[:, -logits_to_keep:]))
