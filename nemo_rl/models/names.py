"""Where a family's checkpoints, or its class in transformers, call a tensor otherwise than the weight table does."""

from collections.abc import Iterable
from dataclasses import dataclass

Renames = tuple[tuple[str, str], ...]  # a part of our name and what takes its place, applied in turn


@dataclass(frozen=True)
class Names:
    in_checkpoints: Renames = ()
    in_transformers: Renames = ()

    def published(self, name: str) -> str:
        """The name in a checkpoint, which is also the one that vLLM's loaders know."""
        return _renamed(name, self.in_checkpoints)

    def of_published(self, name: str) -> str:
        return _renamed(name, ((theirs, ours) for ours, theirs in reversed(self.in_checkpoints)))

    def loaded(self, name: str) -> str:
        """The name in the model that transformers has loaded, which PEFT's files use too."""
        return _renamed(name, self.in_transformers)


def _renamed(name: str, renames: Iterable[tuple[str, str]]) -> str:
    for old, new in renames:
        name = name.replace(old, new)
    return name


USUAL_NAMES = Names()
_BIAS = ".mlp.gate.e_score", ".mlp.e_score"
_MIXTRAL = (".gate_proj", ".w1"), (".down_proj", ".w2"), (".up_proj", ".w3"), (".mlp.", ".block_sparse_moe.")
_ENDS = ("model.embed_tokens.", "model.embeddings."), ("model.norm.", "model.norm_f.")
_BY_MODEL_TYPE = {
    "minimax_m2": Names((_BIAS, *_MIXTRAL), (_BIAS,)),
    "nemotron_h": Names((*_ENDS, ("model.", "backbone.")), _ENDS),
    "glm5_next": Names(
        in_transformers=(
            *((f"self_attn.{name}", f"self_attn.forget_gate.{name}") for name in ("f_", "dt_bias", "A_log")),
            *((f".hc_{block}_", f".{block}_hc.") for block in ("attn", "ffn")),
        )
    ),
}


def names_of(model_type: str) -> Names:
    return _BY_MODEL_TYPE.get(model_type, USUAL_NAMES)
