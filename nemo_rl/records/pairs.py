"""Preference pairs as the policy's samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_rl.records.trajectory import Sample


def paired(pairs: Sequence[Sequence[Sample]]) -> list[Sample]:
    """Each pair's chosen and rejected sample, marked so that they are packed together."""
    return [replace(sample, pair=number) for number, pair in enumerate(pairs) for sample in pair]


def scored_at_end(sample: Sample) -> Sample:
    """A head sees the tokens before a label, so a score for the whole sequence needs one label after it."""
    response = np.append(sample.response, np.int32(0))
    return replace(sample, response=response, loss_mask=np.arange(len(response)) == len(sample.response))
