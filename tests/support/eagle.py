"""EAGLE-3 drafts for the tests' models."""

import json

import torch
from safetensors.torch import save_file

from tests.support.models import read_tensors


def write_draft(folder, policy, own_head=False, **changes):
    """For a model of token pairs. Each token attends to itself and passes its embedding on, so its guesses are right.

    It uses the policy's embedding. Its own head has the tokens in another order, and lacks the first.
    """
    config = json.loads((policy / "config.json").read_text())
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"vocab_size": vocabulary, "draft_vocab_size": vocabulary - own_head}
    described = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "tie_word_embeddings": False}
    folder.mkdir()
    settings = described | sizes | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]} | changes
    (folder / "config.json").write_text(json.dumps(settings))

    of_embedding = torch.eye(hidden, 2 * hidden)
    layer = {f"self_attn.{name}_proj": 3 * of_embedding for name in "qkv"} | {"self_attn.o_proj": torch.eye(hidden)}
    layer |= {f"mlp.{name}_proj": torch.zeros(hidden, hidden) for name in ("gate", "up", "down")}
    layer |= {name: torch.ones(hidden) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")}
    tensors = {f"midlayer.{name}.weight": tensor for name, tensor in layer.items()}
    tensors |= {"fc.weight": torch.zeros(hidden, 3 * hidden), "norm.weight": torch.ones(hidden)}
    if own_head:
        tokens = torch.arange(vocabulary - 1, 0, -1)
        tensors["lm_head.weight"] = read_tensors(policy)["lm_head.weight"][tokens]
        tensors["d2t"] = tokens - torch.arange(len(tokens))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def drafting(folder, tokens=2):
    settings = f"method:eagle3,model:'{folder}',num_speculative_tokens:{tokens}"
    return f"+policy.generation.vllm_kwargs.speculative_config={{{settings}}}"
