"""Random trees, and their paths as separate sequences."""

import numpy as np

from nemo_rl.records.trajectory import Branch, Sample

# Micro-batches that hold the tests' trees, and that do not.
WHOLE = ["policy.sequence_packing.train_mb_tokens=400"]
SPLIT = ["policy.max_total_sequence_length=28", "policy.sequence_packing={train_mb_tokens:28,logprob_mb_tokens:28}"]


def random_tree(rng, prompt, branches, longest=9, vocab=288):
    """Branches leave from anywhere: the prompt, a response, a path's end, or nothing. Some have no label."""
    starts = len(prompt) + rng.integers(1, longest, size=branches + 1).cumsum()
    parents = [rng.choice([-1, start - 1, *rng.integers(start, size=8)]) for start in starts[:-1]]
    found = tuple(Branch(int(start), int(parent)) for start, parent in zip(starts, parents, strict=False))
    response = rng.integers(vocab, size=starts[-1] - len(prompt), dtype=np.int32)
    mask = (rng.random(len(response)) < 0.6) | (np.arange(len(response)) == 0)
    mask[[branch.start - len(prompt) for branch in found if branch.parent < 0]] = False
    return Sample(prompt, response, mask, {"weight": rng.normal(size=mask.sum()).astype(np.float32)}, branches=found)


def random_trees(seed, groups=2, group_size=2, branches=6, vocab=288, system=12):
    """Every prompt starts with some of one system prompt."""
    rng, samples = np.random.default_rng(seed), []
    start = rng.integers(vocab, size=system, dtype=np.int32)
    for _ in range(groups):
        own = rng.integers(vocab, size=rng.integers(1, 6), dtype=np.int32)
        prompt = np.concatenate([start[: system - rng.integers(system // 2)], own])
        samples += [
            random_tree(rng, prompt, rng.integers(branches // 2, branches + 1), 9, vocab) for _ in range(group_size)
        ]
    return samples


def path_to(sample, index):
    """The indices of the tokens up to `index`, a step at a time."""
    parents, path = {branch.start: branch.parent for branch in sample.branches}, []
    while index >= 0:
        path.append(index)
        index = parents.get(index, index - 1)
    return path[::-1]


def separate_paths(sample):
    """Plain samples that have each of the tree's labels once, with the indices of those among the tree's."""
    tokens, left = np.r_[sample.prompt, sample.response], np.r_[np.zeros(len(sample.prompt), bool), sample.loss_mask]
    numbers = left.cumsum() - 1
    while left.any():
        path = np.array(path_to(sample, np.flatnonzero(left)[-1]))
        labels = numbers[path[left[path]]]
        columns = {name: own[labels] if np.ndim(own) else own for name, own in sample.columns.items()}
        sets = sample.replay.kept_sets
        replay = sample.replay.at(path[:-1]).with_kept_sets([sets and sets.at(labels)])
        yield Sample(tokens[path[:1]], tokens[path[1:]], left[path[1:]], columns, replay), labels
        left[path] = False
