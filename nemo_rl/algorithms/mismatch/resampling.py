"""Responses without staleness: the engines sample stretches of stale ones again, with the trainer's weights."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nemo_rl.generation.group import Affinity, Engines
from nemo_rl.records.branches import paths_to
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.records.trajectory import Sample, Tokens

_LONGEST = 128  # tokens, so that the step does not wait for whole responses


class Stretch(NamedTuple):
    """Tokens that the policy generated one after another."""

    sample: Sample
    start: int  # in the response
    length: int

    def context(self) -> Tokens:
        """The tokens before it on its path."""
        sample = self.sample
        tokens = np.concatenate([sample.prompt, sample.response])
        path = paths_to(sample, np.arange(len(sample.response)) == self.start)
        return np.concatenate([tokens[run.start : run.stop] for run in path])[:-1]


def stretches_of(sample: Sample) -> Iterator[Stretch]:
    """Every token in the loss mask is in one of them."""
    labels = np.flatnonzero(sample.loss_mask)
    forks = [branch.start - len(sample.prompt) for branch in sample.branches]
    is_first = (np.diff(labels) > 1) | np.isin(labels[1:], forks)
    for turn in np.split(labels, np.flatnonzero(is_first) + 1):
        for part in np.array_split(turn, -(-len(turn) // _LONGEST)):
            yield Stretch(sample, int(part[0]), len(part))


async def resampled(
    engines: Engines, samples: Sequence[Sample], sampling: Sampling, random: np.random.Generator
) -> list[Sample]:
    """Every stretch is as likely to be chosen, so each token has the weight that it has in the samples' mean error."""
    stretches = [stretch for sample in samples for stretch in stretches_of(sample)]
    chosen = [stretches[index] for index in random.choice(len(stretches), len(samples), replace=False)]
    requests = [
        Request(own.context(), int(random.integers(2**31)), own.length, sampling, is_urgent=True) for own in chosen
    ]
    completions = await asyncio.gather(*(engines.generate(request, Affinity()) for request in requests))
    return [
        replace(Sample.scoring(request.prompt, own.tokens), columns={"sampler": own.logprobs}, replay=own.replay)
        for request, own in zip(requests, completions, strict=True)
    ]
