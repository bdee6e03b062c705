"""The engines' capture of the indexer's selections. test_indexer_runs.py has vLLM itself."""

import asyncio

import numpy as np
import pytest
import torch

from nemo_rl.errors import RunError
from nemo_rl.generation.selection_bits import write_bits
from nemo_rl.generation.vllm.indexer import selections_in
from nemo_rl.models.model import read_model
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.records.selections import packed
from tests.support.engines import embedded_engine
from tests.support.models import load_reference
from tests.support.recipes import tiny


def keys_in(selection, position):
    """For each indexer, the selected positions."""
    bits = np.unpackbits(np.frombuffer(selection, np.uint8), bitorder="little")
    return [row.nonzero()[0].tolist() for row in bits.reshape(-1, position // 8 * 8 + 8)]


def random_keys(tokens, top_k):
    """[tokens, 2 indexers, 512] of bool."""
    scores = np.random.default_rng(0).random((tokens, 2, 512)) + (np.arange(512) > np.arange(tokens)[:, None, None])
    return scores.argsort().argsort() < top_k


@pytest.mark.parametrize("family", ["glm5.2", pytest.param("deepseek-v3.2", marks=pytest.mark.slow)])
def test_padded_cached_decoding_records_the_keys_of_a_plain_pass(checkpoints, family):
    engine, reference = (
        embedded_engine(checkpoints[family], replay_kinds=("selections",)),
        load_reference(checkpoints[family]),
    )
    prompts = [np.random.default_rng(length).integers(16, size=length, dtype=np.int32) for length in (21, 3, 11)]
    requests = [Request(prompt, seed, 7 + 3 * seed, Sampling()) for prompt in prompts for seed in (0, 1)]

    async def all_at_once():
        return await asyncio.gather(*map(engine.generate, requests))

    for name, module in reference.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_hook(lambda _, __, keys: expected.append(keys[0].sort().values))
    for request, completion in zip(requests, asyncio.run(all_at_once()), strict=True):
        expected, selections = [], completion.replay.selections
        reference(torch.tensor([[*request.prompt, *completion.tokens[:-1]]]).long())
        assert selections[:8].tolist() == [b""] * 8
        found = [keys_in(row, position) for position, row in enumerate(selections) if position >= 8]
        assert found == torch.stack(expected, 1)[8:].tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_the_selections_are_found_behind_vllms_routed_experts(dtype):
    model, keys = read_model(tiny().policy).architecture, random_keys(300, 16)
    extra = np.packbits(keys, 2, "little").view(dtype).reshape(300, -1, 2)
    returned = np.concatenate([np.ones((300, model.num_layers, 2), dtype), extra], 1)
    selections = selections_in(returned, 299, model)
    assert len(selections) == 299 and not any(selections[:16])
    for position in range(16, 299):
        assert keys_in(selections[position], position) == [row.nonzero()[0].tolist() for row in keys[position]]
    for short in (None, returned[:298], returned[:, : model.num_layers]):
        with pytest.raises(RunError, match="no selections"):
            selections_in(short, 299, model)


@pytest.mark.parametrize("position", [16, 23, 24, 299])
@pytest.mark.parametrize(("later", "fault"), [(0, "15 distinct keys"), (1, "a key after"), (200, "a key after")])
def test_a_wrong_capture_is_an_error(position, later, fault):
    keys = random_keys(300, 16)
    keys[position, 1, keys[position, 1].argmax()] = False
    keys[position, 1, position + later] |= later > 0
    with pytest.raises(RunError, match=f"At position {position}, indexer 1 has {fault}"):
        packed(np.packbits(keys[5:], 2, "little"), 5, 16)


@pytest.mark.parametrize("wrong", [-1, 64, 2**31 - 1, 3, 31])
def test_a_key_that_is_missing_repeated_or_out_of_range_fails_validation(wrong):
    words, keys = torch.ones(2, 2, dtype=torch.int32), torch.tensor([[3, 31, 40, 4], [3, 31, 4, wrong]]).int()
    write_bits(words, keys)
    bits = words.view(torch.uint8).numpy()[:, None]
    assert keys_in(packed(bits[:1], 40, 4)[0], 40) == [[3, 4, 31, 40]]
    with pytest.raises(RunError, match="position 41"):
        packed(bits, 40, 4)
