"""transformers has no MTP layer, so one is put together here from its decoder layer, a sequence at a time."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.support.models import load_reference, random_samples, read_tensors
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint
from tests.support.training import Outcome, two_updates, worst_error


def test_the_mtp_loss_and_its_gradient(checkpoints, tmp_path):
    folder, prefix = checkpoints["glm5.2"], "model.layers.4."
    base = on_checkpoint(folder)
    mtp = base + megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)
    jobs = {"off": base, "on": mtp, "detached": mtp + megatron(mtp_detach_heads="true")}
    runs = on_ranks(1, {name: (two_updates, overrides) for name, overrides in jobs.items()})
    off, on, detached = (Outcome.of([runs[name][0][1]]) for name in jobs)

    tensors = read_tensors(folder)
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    one_layer = {f"model.layers.0.{name}": tensor for name, tensor in own.items()}
    one_layer |= {name: tensors[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(one_layer | {"model.norm.weight": own["shared_head.norm.weight"].clone()}, tmp_path / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    config |= {"indexer_types": ["full"], "mlp_layer_types": ["sparse"], "layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    main, predictor, projection = (
        load_reference(folder),
        load_reference(tmp_path),
        own["eh_proj.weight"].requires_grad_(),
    )

    samples, total = random_samples(1), 0
    for sample in samples:
        ids = torch.tensor(np.concatenate([sample.prompt, sample.response])).long()
        if len(ids) > 2:
            states = main.model(ids[None, :-2], use_cache=False).last_hidden_state[0]
            halves = (main.model.embed_tokens(ids[1:-1]), "enorm"), (states, "hnorm")
            joined = (
                torch.cat([F.rms_norm(x, (64,), own[f"{norm}.weight"], 1e-5) for x, norm in halves], 1) @ projection.T
            )
            losses = F.cross_entropy(
                predictor(inputs_embeds=joined[None], use_cache=False).logits[0], ids[2:], reduction="none"
            )
            total += losses[np.concatenate([np.zeros(len(sample.prompt), bool), sample.loss_mask])[2:]].sum()
    loss = 0.3 * total / sum(sample.loss_mask.sum() for sample in samples)
    loss.backward()

    assert on.loss - off.loss == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(on.gradients[f"{prefix}eh_proj.weight"], projection.grad, atol=1e-5, rtol=1e-4)
    assert worst_error({name: detached.gradients[name] for name in off.gradients}, off.gradients)[0] < 1e-5
    assert worst_error({name: on.gradients[name] for name in off.gradients}, off.gradients)[0] > 1e-2
