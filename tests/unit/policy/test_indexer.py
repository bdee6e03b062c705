"""Indexer replay against transformers with the same selections forced on it, and the indexer's loss against float64."""

import json
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from nemo_rl.data import prefix_tree
from nemo_rl.kernels import indexer_loss
from nemo_rl.policy.layers import latent_attention
from nemo_rl.records.branches import positions_of, runs_of
from nemo_rl.records.replay import Replay
from tests.support.adapters import Float64, trained_adapter
from tests.support.models import gradients_by_stored_name, load_reference, random_samples, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.recipes import lora, megatron, on_checkpoint
from tests.support.training import SAMPLING, Outcome, Rank, total, whole, worst_error
from tests.support.trees import SPLIT, WHOLE, random_trees, separate_paths
from tests.unit.generation.test_selections import keys_in

TOP_K, COEFFICIENT = 8, 0.5
LOSS = megatron(**{"model_overrides.dsa_indexer_loss_coeff": COEFFICIENT})
RECOMPUTED = megatron(activation_checkpointing="true")
UNPACKED = ["policy.sequence_packing.enabled=false"]
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("nccl", marks=pytest.mark.gpu)])


def stored(keys_by_layer, position):
    return np.packbits([np.isin(range(position + 1), keys) for keys in keys_by_layer], 1, "little").tobytes()


def samples_with_selections(indexers):
    """Plain groups and trees. Prompts select alike, but in every fifth sample. Every seventh token has no selection."""
    for index, sample in enumerate([*random_samples(1, groups=3), *random_trees(1, branches=9)[:3]]):
        rows = np.full(len(sample.prompt) + len(sample.response) - 1, b"", object)
        for token, position in enumerate(positions_of(runs_of(sample))[:-1].tolist()):
            rng = np.random.default_rng([token, 0 if token < len(sample.prompt) and index % 5 else 1 + index])
            if position >= TOP_K and token % 7:
                rows[token] = stored([rng.permutation(position + 1)[:TOP_K] for _ in range(indexers)], position)
        yield replace(sample, columns={"weight": sample.columns["weight"]}, replay=Replay(selections=rows))


def as_indices(layer, indices, batch):
    return layer.mesh.tensor.all_gather(indices)


def one_update(device, overrides, indexers=2, gathers=False, replays=True):
    rank, samples = Rank(device, overrides), list(samples_with_selections(indexers))
    rank.samples = lambda _: samples if replays else [replace(sample, replay=Replay()) for sample in samples]
    layer = latent_attention.LatentAttentionLayer
    with (
        patch.object(prefix_tree, "LEAST_SHARED", 4),
        patch.object(indexer_loss, "_PAIRS_AT_ONCE", 5 * TOP_K),
        patch.object(layer, "gather_selection", as_indices if gathers else layer.gather_selection),
    ):
        return {"start": rank.weights()} | rank.update(1)


class Reference:
    """transformers on each path by itself, with the selections forced on it, and the indexer's loss written out."""

    def __init__(self, model, layers, replays=True):
        attentions = [layer.self_attn for layer in layers if layer.self_attn.indexer is not None]
        self.model, self.samples, self.replays = model, list(samples_with_selections(len(attentions))), replays
        self.labels = sum(sample.loss_mask.sum() for sample in self.samples)
        self.counts, self.losses, self.logprobs, self.scores = np.zeros(2), [], [], {}
        for column, attention in enumerate(attentions):
            attention.config._attn_implementation = "eager"
            attention.indexer.register_forward_hook(partial(self._force, column))
            attention.register_forward_hook(self._compare)

    def backward(self, coefficient=0):
        for sample in self.samples:
            self.logprobs.append(np.zeros(sample.loss_mask.sum()))
            for self.path, labels in separate_paths(sample):
                first, own = len(self.losses), reference_logprobs(self.model, self.path, SAMPLING.temperature)
                loss = own @ torch.tensor(self.path.columns["weight"]) / self.labels
                (loss + coefficient * sum(self.losses[first:]) if coefficient else loss).backward()
                self.logprobs[-1][labels] = own.detach()
        return self

    def _force(self, column, indexer, inputs, own):
        keys = own.clone()
        for position, row in enumerate(self.path.replay.selections if self.replays else ()):
            if row:
                keys[0, position] = torch.tensor(keys_in(row, position)[column])
                self.counts += len(np.setdiff1d(keys[0, position], own[0, position])), TOP_K
        self.scores[indexer] = _index_scores(indexer, *inputs[:3]), keys[0].long()
        return keys

    def _compare(self, attention, inputs, outputs):
        scores, keys = self.scores[attention.indexer]
        is_selected = torch.zeros_like(scores, dtype=torch.bool).scatter(1, keys, True).tril()
        target = outputs[1][0].detach().mean(0)
        terms = target * (target.log() - scores.masked_fill(~is_selected, -torch.inf).log_softmax(1))
        self.losses.append(terms[:-1][self.path.loss_mask][is_selected[:-1][self.path.loss_mask]].sum() / self.labels)


def _index_scores(indexer, x, q_latent, rotation):
    """Equation 1 of DeepSeek-V3.2's report, with RoPE as a product of complex numbers."""
    width = indexer.qk_rope_head_dim
    turns = torch.complex(*(part[0, :, None, : width // 2].double() for part in rotation))

    def rotated(vectors):
        pairs = (
            vectors[..., :width].unflatten(2, (-1, 2)).mT
            if "Glm" in type(indexer).__name__
            else vectors[..., :width].unflatten(2, (2, -1))
        )
        turned = torch.complex(*pairs.unbind(2)) * turns
        return torch.cat([turned.real, turned.imag, vectors[..., width:]], 2)

    x, q_latent = x[0].detach(), q_latent[0].detach()
    query = rotated(indexer.wq_b(q_latent).double().unflatten(1, (indexer.n_heads, -1)))
    key = rotated(indexer.k_norm(indexer.wk(x)).double()[:, None])[:, 0]
    weights = indexer.weights_proj(x).double() / (indexer.n_heads * indexer.head_dim) ** 0.5
    return torch.einsum("th,ths->ts", weights, (query @ key.T).relu())


@cache
def replayed_in_transformers(folder):
    model = load_reference(folder)
    return Reference(model, model.model.layers).backward()


def assert_replayed(records, reference):
    ours = Outcome.of(records)
    for index, expected in enumerate(reference.logprobs):
        np.testing.assert_allclose(ours.logprobs[index], expected, atol=1e-4, rtol=0)
    theirs = gradients_by_stored_name(reference.model)
    assert worst_error({name: ours.gradients[name] for name in theirs}, theirs)[0] < 1e-4


def assert_learnt(records, folder, replays=True):
    model = Float64(folder, whole(record["start"] for record in records))
    reference = Reference(model, model._model.model.layers, replays).backward(COEFFICIENT)
    expected = {name: factor.grad for name, factor in model.factors.items()}
    of_indexer = {name: gradient for name, gradient in expected.items() if ".indexer." in name}
    gradients = Outcome.of(records).gradients
    assert min(gradient.abs().max() for gradient in of_indexer.values()) > 0
    assert worst_error({name: gradients[name] for name in of_indexer}, of_indexer)[0] < 1e-4
    assert worst_error(gradients, expected)[0] < 1e-4
    loss = total(record["pass"] for record in records).statistics["indexer_loss"]
    assert loss == pytest.approx(sum(reference.losses).item(), rel=1e-4)


ADAPTED = [*trained_adapter(target_modules="[q_a_proj,kv_b_proj,'indexer.*']"), *LOSS]


@each_device
def test_one_rank_matches_transformers(checkpoints, device):
    start = on_checkpoint(folder := checkpoints["glm5.2"])
    jobs = {
        "mask": (one_update, [*start, *WHOLE, *RECOMPUTED]),
        "indices": (one_update, [*start, *SPLIT], 2, True),
        "adapted": (one_update, [*start, *WHOLE, *ADAPTED, *RECOMPUTED]),
    }
    runs = on_ranks(1, jobs, device)
    assert_replayed(runs["mask"], replayed_in_transformers(folder))
    assert_replayed(runs["indices"], replayed_in_transformers(folder))
    assert_learnt(runs["adapted"], folder)


@each_device
@pytest.mark.parametrize(
    ("layout", "is_adapted", "gathers"),
    [
        pytest.param({"tp": 2, "cp": 2}, True, False, marks=pytest.mark.slow, id="adapted tp cp"),
        pytest.param({"pp": 2, "ep": 2}, True, True, marks=pytest.mark.nightly, id="adapted dp pp"),
        pytest.param({"tp": 2, "cp": 2}, False, True, marks=pytest.mark.nightly, id="indices tp cp"),
        pytest.param({"tp": 2, "pp": 2}, False, False, marks=pytest.mark.nightly, id="mask tp pp"),
    ],
)
def test_every_layout_matches_transformers(checkpoints, device, layout, is_adapted, gathers):
    folder, packing = checkpoints["glm5.2"], WHOLE if "cp" in layout else SPLIT
    overrides = [*on_checkpoint(folder), *packing, *RECOMPUTED, *megatron(**layout), *ADAPTED * is_adapted]
    records = on_ranks(4, {0: (one_update, overrides, 2, gathers)}, device)[0]
    if is_adapted:
        assert_learnt(records, folder)
    else:
        assert_replayed(records, replayed_in_transformers(folder))


def plain_update(device, overrides):
    rank = Rank(device, overrides)
    samples = [path for sample in samples_with_selections(2) for path, _ in separate_paths(sample)]
    rank.samples = lambda _: samples
    return rank.update(1)


@pytest.mark.nightly
def test_the_counts_of_keys_match_and_the_mtp_layer_selects_for_itself(checkpoints):
    mtp = megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)
    overrides = [*on_checkpoint(checkpoints["glm5.2"]), *UNPACKED, *mtp, *RECOMPUTED, *megatron(tp=2)]
    statistics = total(record["pass"] for record in on_ranks(2, {0: (plain_update, overrides)})[0]).statistics
    reselected, replayed = replayed_in_transformers(checkpoints["glm5.2"]).counts
    assert [statistics["reselected_keys"], statistics["replayed_keys"]] == [reselected, replayed]
    assert 0 < reselected < replayed


@pytest.mark.nightly
@pytest.mark.parametrize("target", ["wq_b", "wk", "weights_proj"])
def test_one_projection_of_deepseeks_indexer_learns_alone_on_its_own_selections(checkpoints, target):
    offloaded = megatron(fine_grained_activation_offloading="true", pp=2)
    overrides = [*on_checkpoint(checkpoints["deepseek-v3.2"]), *trained_adapter(target_modules=target), *LOSS]
    records = on_ranks(2, {0: (one_update, [*overrides, *UNPACKED, *offloaded], 4, False, False)})[0]
    assert_learnt(records, checkpoints["deepseek-v3.2"], replays=False)


@pytest.mark.nightly
def test_an_adapter_from_peft_brings_the_indexers_factors(checkpoints, tmp_path):
    torch.manual_seed(0)
    targets, folder = ["wq_b", "wk", "weights_proj"], checkpoints["glm5.2"]
    model = get_peft_model(load_reference(folder), LoraConfig(r=8, target_modules=targets, init_lora_weights=False))
    model.save_pretrained(tmp_path)
    adapter = lora(alpha=8, target_modules=json.dumps(targets), restore_from=tmp_path)
    (record,) = on_ranks(1, {0: (one_update, [*on_checkpoint(folder), *WHOLE, *adapter, *LOSS], 2, False, False)})[0]
    sample, base = random_samples(1, groups=3)[-1], load_reference(folder)
    adapted, plain = (reference_logprobs(own, sample, SAMPLING.temperature).detach() for own in (model, base))
    np.testing.assert_allclose(record["pass"].logprobs[8], adapted, atol=1e-4, rtol=0)
    assert (adapted - plain).abs().max() > 0.01
