"""An EAGLE-3 draft model: a layer or two that guess tokens from the policy's hidden states. It is never trained."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.models.hub import Unavailable, fetch, open_weights, read_json

DRAFT_MODEL = "policy.generation.vllm_kwargs.speculative_config.model"
_WEIGHTS = ["*.safetensors", "pytorch_model*.bin"]
_REMEDY = "Name an EAGLE-3 draft that was made for this model."


@dataclass(frozen=True)
class EagleDraft:
    folder: Path
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    drafted_vocab_size: int  # its head may have only the commonest tokens
    target_hidden_size: int
    target_layers: tuple[int, ...]  # whose inputs it reads. Empty: vLLM chooses three.

    @property
    def parameters(self) -> int:
        """With an embedding of its own, which a draft may also share with the policy."""
        attention = self.head_dim * (3 * self.heads + 4 * self.kv_heads)  # its inputs are twice as wide
        inputs = self.target_hidden_size * (len(self.target_layers) or 3)
        rows = self.layers * (attention + 3 * self.mlp_size) + inputs + self.vocab_size + self.drafted_vocab_size
        return self.hidden_size * rows

    @property
    def cached_values(self) -> int:
        """For a token, in the KV cache."""
        return self.layers * 2 * self.kv_heads * self.head_dim


@cache  # `check` tries many variants of a recipe, and the Hub may take seconds to fail
def find_draft(name: str) -> EagleDraft | RecipeError:
    """Reads only config.json, in the original form or in that of the `speculators` library."""
    try:
        folder = fetch(name, DRAFT_MODEL, ["config.json"])
    except Unavailable as error:
        return error
    try:
        return _described(folder, read_json(folder / "config.json"))
    except RecipeError as error:
        return refuse(DRAFT_MODEL, error.problems[0].cause, _REMEDY)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        return refuse(DRAFT_MODEL, f"{folder / 'config.json'} lacks a size, or has a wrong one: {error}.", _REMEDY)


def fetch_draft(name: str) -> Path:
    """The folder, with its weights. vLLM would start with random values for a tensor that is not there."""
    if isinstance(draft := find_draft(name), RecipeError):
        raise draft
    folder = fetch(name, DRAFT_MODEL, ["config.json", "*.index.json", *_WEIGHTS])
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise refuse(DRAFT_MODEL, f"{folder} holds no weights.", "Download or copy it again.")
    names = set[str]()
    for path in folder.glob(_WEIGHTS[0]):
        try:
            with open_weights(path) as file:
                names.update(own.replace("midlayer.", "layers.0.") for own in file.offset_keys())
        except RecipeError as error:
            raise refuse(DRAFT_MODEL, error.problems[0].cause, error.problems[0].remedy) from None
    needed = ["layers.0.hidden_norm.weight", *(f"layers.{n}.mlp.down_proj.weight" for n in range(draft.layers))]
    needed += ["d2t", "lm_head.weight"] * (draft.drafted_vocab_size != draft.vocab_size)
    if names and (missing := [own for own in needed if own not in names]):
        raise refuse(DRAFT_MODEL, f"{folder} lacks the tensor {missing[0]}.", _REMEDY)
    return folder


def _described(folder: Path, config: dict[str, Any]) -> EagleDraft:
    kind = f"{config.get('speculators_model_type')} {config.get('architectures')}"
    if "eagle3" not in kind.lower() and ("draft_vocab_size" not in config or "speculators_model_type" in config):
        raise refuse(DRAFT_MODEL, f"{folder / 'config.json'} does not describe an EAGLE-3 draft.", _REMEDY)
    own = config | (config.get("eagle_config") or {}) | (config.get("transformer_layer_config") or {})
    hidden, heads, vocabulary = int(own["hidden_size"]), int(own["num_attention_heads"]), int(own["vocab_size"])
    return EagleDraft(
        folder=folder,
        hidden_size=hidden,
        mlp_size=int(own["intermediate_size"]),
        layers=int(own["num_hidden_layers"]),
        heads=heads,
        kv_heads=int(own.get("num_key_value_heads") or heads),
        head_dim=int(own.get("head_dim") or hidden // heads),
        vocab_size=vocabulary,
        drafted_vocab_size=int(own.get("draft_vocab_size") or vocabulary),
        target_hidden_size=int(own.get("target_hidden_size") or hidden),
        target_layers=tuple(map(int, own.get("eagle_aux_hidden_state_layer_ids") or ())),
    )
