import numpy as np
import pytest

from nemo_rl.data.order import MixEntry, epoch_order


@pytest.mark.parametrize("seed", range(20))
def test_a_mix_keeps_to_its_weights_everywhere_and_repeats_no_row_before_the_rest(seed):
    rng = np.random.default_rng(seed)
    mix = [
        MixEntry(int(rng.integers(1, 40)), float(rng.choice([0.01, 1, 1, 2.5, 7]))) for _ in range(rng.integers(1, 5))
    ]
    ends, weights = np.cumsum([own.rows for own in mix]), np.array([own.weight for own in mix])
    order = np.concatenate([epoch_order(epoch, ends[-1], mix, seed or None) for epoch in range(9)])
    sources = np.searchsorted(ends, order, side="right")
    assert len(order) == 9 * ends[-1]
    for index, own in enumerate(mix):
        expected = np.arange(1, len(order) + 1) * weights[index] / weights.sum()
        assert np.abs(np.cumsum(sources == index) - expected).max() <= 2
        drawn = order[sources == index]
        assert all(len(set(part)) == len(part) for part in np.split(drawn, range(own.rows, len(drawn), own.rows)))
