"""What an engine's kept sets must be, from transformers' logits in float64."""

import numpy as np
import torch


def check_kept_sets(model, prompt, tokens, logprobs, sets, sampling, limit, tolerance=1e-4):
    """Returns the sizes. The engine's log-probabilities must be those of float64 over its own sets."""
    with torch.no_grad():
        logits = model(torch.tensor(np.r_[prompt, tokens[:-1]]).long()[None]).logits[0, len(prompt) - 1 :]
    rows = logits.double().numpy() / sampling.temperature
    each_set = np.split(sets.tokens, sets.sizes.cumsum())[:-1]
    for row, token, logprob, kept in zip(rows, tokens, logprobs, each_set, strict=True):
        least, most = (_size(row, sampling, margin) for margin in (-tolerance, tolerance))
        if not len(kept):
            assert most > limit
            continue
        assert least <= len(set(kept.tolist())) == len(kept) <= min(most, limit)
        assert row[kept].min() > np.delete(row, kept).max() - tolerance
        assert abs(row[token] - np.logaddexp.reduce(row[kept]) - logprob) < tolerance
    return sets.sizes


def _size(row, sampling, margin):
    """A token within `margin` of the cut may fall on either side."""
    order = np.argsort(-row)[: sampling.top_k]
    probabilities = np.exp(row[order] - np.logaddexp.reduce(row[order]))
    return np.count_nonzero(probabilities.cumsum() - probabilities < sampling.top_p + margin)
