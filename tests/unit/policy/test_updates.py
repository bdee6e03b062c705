"""The optimizers' parts that need no ranks."""

import math

import pytest
import torch

from nemo_rl.models.table import COLUMNS, ROWS, Weight
from nemo_rl.policy.optim.newton_schulz import orthogonalise, polynomials
from nemo_rl.policy.optim.rounding import NOISE_RANGE, noise_for, round_stochastically
from nemo_rl.policy.shards import ShardLayout
from nemo_rl.refit.plan import ShardIndex
from tests.support.optimizers import newton_schulz


def shard(shape, split=None, part=0, parts=1, name="w"):
    own = tuple(size // parts if axis == split else size for axis, size in enumerate(shape))
    return ShardLayout(Weight(name, shape, name, split), 0, own, ShardIndex(part, parts))


def noise(own, update=1):
    return noise_for([own], range(own.size), update, "cpu")


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-3), (torch.float16, 0.1)])
@pytest.mark.parametrize("kind", ["simple", "quintic", "polar_express"])
@pytest.mark.parametrize("shape", [(48, 160), (160, 48), (64, 64)])
def test_newton_schulz_is_the_polynomial_of_each_matrixs_singular_values(shape, kind, dtype, limit):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    falling = 1 / torch.arange(1, len(values) + 1)
    batch = torch.stack([left * own @ right for own in (values, 1e-5 * falling, 1e3 * (falling > 0.1), 0 * values)])
    steps = polynomials(kind, 5)
    for actual, matrix in zip(orthogonalise(batch, steps, dtype), batch, strict=True):
        expected = newton_schulz(matrix, steps)
        assert (actual - expected).norm() <= limit * expected.norm()


@pytest.mark.parametrize("kind", ["simple", "quintic", "polar_express"])
def test_five_steps_bring_singular_values_near_1(kind):
    values = torch.logspace(-2, 0, 1000)
    for a, b, c in polynomials(kind, 5):
        values = a * values + b * values**3 + c * values**5
    assert (values - 1).abs().max() < (0.33 if kind == "simple" else 0.16)


def test_over_all_noise_a_value_rounds_to_its_neighbours_and_averages_exactly_itself():
    torch.manual_seed(0)
    values = torch.cat([torch.randn(20) * torch.logspace(-30, 30, 20), torch.tensor([0, 1, 2 - 2**-23, -1e-39])])
    every = torch.arange(NOISE_RANGE, dtype=torch.int32)
    for value in values:
        rounded = round_stochastically(value.expand(NOISE_RANGE), every).double()
        assert rounded.mean() == value and len(rounded.unique()) <= 2


def test_what_is_not_finite_stays_so():
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    infinities = torch.tensor([math.inf, -math.inf])
    for own in torch.tensor([0, NOISE_RANGE - 1], dtype=torch.int32):
        assert round_stochastically(nans, own).isnan().all()
        assert torch.equal(round_stochastically(infinities, own).float(), infinities)


def test_noise_is_uniform_and_unrelated_between_neighbours_moments_updates_and_weights():
    shape = (256, 1024)
    first, second = noise(shard(shape))
    others = [first.roll(1), second, noise(shard(shape), update=2)[0], noise(shard(shape, name="v"))[0]]
    correlations = torch.stack([first, *others]).double().corrcoef() - torch.eye(5)
    assert correlations.abs().max() < 4 / len(first) ** 0.5
    for bits in (first >> 8, first & 255, second >> 8):
        assert ((bits.bincount(minlength=256) - 1024) ** 2 / 1024).sum() < 350  # chi-squared: 255, give or take 23


@pytest.mark.parametrize("split", [ROWS, COLUMNS])
def test_noise_does_not_depend_on_the_layout(split):
    part, whole = shard((6, 12), split, 1, 3), noise(shard((6, 12))).view(2, 6, 12)
    assert torch.equal(noise_for([part], range(5, 19), 1, "cpu"), whole[:, *part.region].flatten(1)[:, 5:19])


def test_a_second_moment_in_bfloat16_decays_where_rounding_to_nearest_would_hold_it_still():
    own, moment = shard((4096,)), torch.ones(4096, dtype=torch.bfloat16)
    assert (moment.float() * 0.999).bfloat16().eq(1).all()
    for update in range(1000):
        moment = round_stochastically(moment.float() * 0.999, noise(own, update)[1])
    assert abs(moment.double().mean() - 0.999**1000) < 4 * moment.double().std() / 4096**0.5
