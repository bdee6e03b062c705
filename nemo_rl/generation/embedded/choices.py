"""Recording the experts and the keys that a transformers model chooses, for the trainer to replay."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.selection_bits import WORD, write_bits
from nemo_rl.records.replay import NO_REPLAY, Replay
from nemo_rl.records.selections import packed


class ChoiceRecorder:
    def __init__(self, model: Any, spec: EngineSpec) -> None:
        self._shape = spec.model.architecture
        self._experts: dict[Any, Tensor] = {}  # by module, [sequences * tokens, experts a token]
        self._keys: dict[Any, Tensor] = {}  # by module, [sequences, tokens, top_k]
        for name, module in model.named_modules():
            if "routed_experts" in spec.replay_kinds and name.endswith(".experts"):
                module.register_forward_pre_hook(lambda experts, inputs: self._experts.update({experts: inputs[1]}))
            if "selections" in spec.replay_kinds and name.endswith(".self_attn.indexer"):
                module.register_forward_hook(lambda indexer, _, keys: self._keys.update({indexer: keys}))

    def take(self, mask: Tensor, tokens: int) -> list[Replay]:
        """Each sequence's choices in the latest pass, which computed the last `tokens` columns of the attention mask.

        The padding on the left is cut off.
        """
        if not (self._experts or self._keys):
            return [NO_REPLAY] * len(mask)
        lengths = mask.sum(1).tolist()
        routed, bits = self._routed_experts(len(mask)), self._bits(mask)
        replays = []
        for row, length in enumerate(lengths):
            own, selections = slice(max(0, tokens - length), None), None
            if bits is not None and (indexer := self._shape.indexer):
                selections = packed(bits[row, own], max(0, length - tokens), indexer.top_k)
            replays.append(Replay(None if routed is None else routed[row, own], selections))
        return replays

    def _routed_experts(self, sequences: int) -> np.ndarray | None:
        """[sequences, tokens, MoE layers, experts a token]."""
        if not (self._experts and (experts := self._shape.experts)):
            return None
        choices = torch.stack(list(self._experts.values()), 1).unflatten(0, (sequences, -1))
        return choices.cpu().numpy().astype(np.min_scalar_type(experts.count - 1))

    def _bits(self, mask: Tensor) -> np.ndarray | None:
        """[sequences, tokens, indexers, bytes]. transformers counts keys from the start of the padding."""
        if not self._keys:
            return None
        padding = (mask == 0).sum(1, dtype=torch.int32).view(-1, 1, 1, 1)
        keys = torch.stack(list(self._keys.values()), 2) - padding
        self._keys.clear()
        words = keys.new_empty(*keys.shape[:3], -(-mask.shape[1] // (2 * WORD)) * 2)
        write_bits(words.flatten(0, 2), keys.flatten(0, 2))
        return words.view(torch.uint8).cpu().numpy()
