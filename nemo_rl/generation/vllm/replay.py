"""The sampler's choices in vLLM's answer."""

from itertools import chain

import numpy as np
from vllm.outputs import CompletionOutput, SamplingMask

from nemo_rl.errors import RunError
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.vllm.indexer import selections_in
from nemo_rl.models.architecture import Architecture
from nemo_rl.records.replay import KeptSets, Replay, RoutedExperts


def replay_in(output: CompletionOutput, prompt_tokens: int, spec: EngineSpec) -> Replay:
    model = spec.model.architecture
    kinds = spec.replay_kinds
    inputs = prompt_tokens + len(output.token_ids) - 1
    return Replay(
        _routed_experts(output.routed_experts, inputs, model) if "routed_experts" in kinds else None,
        selections_in(output.routed_experts, inputs, model) if "selections" in kinds else None,
        _kept_sets(output.sampling_mask, np.array(output.token_ids)) if "kept_sets" in kinds else None,
    )


def _routed_experts(returned: np.ndarray | None, tokens: int, model: Architecture) -> RoutedExperts:
    """vLLM's array has entries for the dense layers too, and may run on past a stop string."""
    if returned is None or len(returned) < tokens or returned.shape[1] < model.num_layers:
        raise RunError(f"vLLM returned no routed experts, or too few, for a sequence of {tokens} tokens.")
    routed_experts: RoutedExperts = returned[:tokens, model.routed_layers]
    if (np.diff(np.sort(routed_experts), axis=2) == 0).any():
        raise RunError("vLLM returned the same routed expert twice for a token, so it did not record them all.")
    return routed_experts


def _kept_sets(mask: SamplingMask | None, tokens: np.ndarray) -> KeptSets:
    lists = mask.token_ids if mask else []
    sizes = np.fromiter(map(len, lists), np.int32, len(lists))
    sets = KeptSets(np.fromiter(chain.from_iterable(lists), np.int32, sizes.sum()), sizes)
    if not sets.are_of(tokens):
        raise RunError("vLLM returned no kept sets for a response, or sets that lack the tokens that it sampled.")
    return sets
