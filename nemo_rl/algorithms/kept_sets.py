"""The metrics of sampling replay."""

from collections.abc import Sequence

import numpy as np

from nemo_rl.records.trajectory import Sample
from nemo_rl.tracking.metrics import Metrics


def kept_set_metrics(samples: Sequence[Sample]) -> Metrics:
    if not (parts := [sets.sizes for sample in samples if (sets := sample.replay.kept_sets)]):
        return {}
    sizes = np.concatenate(parts)
    return {
        "sampling_replay/recomputed_share": float((sizes == 0).mean()),
        "sampling_replay/mean_kept_tokens": float(sizes.sum() / max(1, np.count_nonzero(sizes))),
    }
