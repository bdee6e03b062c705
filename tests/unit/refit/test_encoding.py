"""Quantised matrices on their way from real ranks, whose parts may cut a block, to an engine's shards."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

from nemo_rl.checkpointing.fp8 import dequantise, quantise
from nemo_rl.errors import RunError
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.fp8 import SCALE
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.table import COLUMNS, ROWS, Weight
from nemo_rl.refit.plan import Destination, ShardIndex
from tests.support.ranks import on_ranks
from tests.support.refits import Refits, Source

RANKS, SHAPE = 4, (384, 384)  # so two ranks cut one block, and four cut all three
WEIGHTS = {w.name: w for w in (Weight(f"m{axis}.weight", SHAPE, f"m{axis}", axis) for axis in (ROWS, COLUMNS))}
_SEEDED = torch.Generator().manual_seed(0)
VALUES = torch.randn(SHAPE, generator=_SEEDED) * torch.rand(SHAPE[0], 1, generator=_SEEDED).exp()
CODES = torch.randint(256, (384, 192), generator=_SEEDED, dtype=torch.uint8)
SCALES = torch.randint(-9, 3, (384, 12), generator=_SEEDED).float().exp2().bfloat16()
LAYOUTS = list(product([1, 2, 4], [1, 3]))  # the trainer's parts, and the engine's shards


def held(form):
    """What a trainer has. It repeats the scale of a block for each row, and for each rank that has some of it."""
    if form == "fp8":
        values, scales = quantise(VALUES)
        return QuantisedMatrix(form, values.view(torch.uint8), scales.repeat_interleave(128, 0).repeat_interleave(4, 1))
    return QuantisedMatrix(form, CODES, SCALES) if form else VALUES


def refit(device, parts, shards, held_as, sent_as, powers_of_two=False):
    """What the workers got, after the refit's own verification."""

    def part(name):
        def cut(tensor):
            return tensor.chunk(parts, WEIGHTS[name].split)[index].contiguous().to(device)

        return (
            cut(whole) if torch.is_tensor(whole) else QuantisedMatrix(whole.form, cut(whole.values), cut(whole.scales))
        )

    index, whole, modules = dist.get_rank() % parts, held(held_as), frozenset(["m0", "m1"])
    workers = [Destination(str(n), "cpu", shards=dict.fromkeys(modules, ShardIndex(n, shards))) for n in range(shards)]
    source = Source(device, dict.fromkeys(WEIGHTS, ShardIndex(index, parts)), part)
    encoding = "bfloat16", sent_as and Quantisation(sent_as, modules), powers_of_two
    refits = Refits(source, list(WEIGHTS.values()), workers, 120_000, *encoding)
    loaded = {key: tensor.view(torch.uint8) for key, tensor in refits.run().items()}
    refits.receipts[0].received.sums[0] ^= 1
    with pytest.raises(RunError, match="0 computed another checksum"):
        refits.verify()
    own = {t: [loaded[worker.name, t.name] for worker in workers] for t in refits.inventory.weights}
    joined = {t.name: each[0] if t.split is None else torch.cat(each, t.split) for t, each in own.items()}
    return joined if dist.get_rank() == 0 else None


@pytest.fixture(scope="module")
def arrived():
    forms = [(None, "fp8"), (None, "fp8", True), ("fp8", "fp8"), ("int4", "int4"), ("mxfp4", "mxfp4"), ("nf4", None)]
    jobs = {(*layout, *own): (refit, *layout, *own) for layout in LAYOUTS for own in forms}
    results = on_ranks(RANKS, jobs)
    return lambda *form: [(name, results[(*layout, *form)][0]) for layout in LAYOUTS for name in WEIGHTS]


@pytest.mark.slow
@pytest.mark.parametrize("form", [(None, "fp8"), (None, "fp8", True), ("fp8", "fp8")], ids=["trained", "pow2", "base"])
def test_fp8_arrives_as_the_whole_matrix_would_be_quantised(arrived, form):
    values, scales = quantise(VALUES if form[0] else VALUES.bfloat16(), *form[2:])
    assert (dequantise(values, scales) - VALUES).norm() < 0.04 * VALUES.norm()
    for name, tensors in arrived(*form):
        assert torch.equal(tensors[name], values.view(torch.uint8))
        assert torch.equal(tensors[name + SCALE].view(torch.float32), scales)


@pytest.mark.slow
def test_four_bits_arrive_as_a_checkpoint_stores_them_and_nf4_dequantised(arrived):
    for name, tensors in arrived("int4", "int4"):
        assert torch.equal(tensors[f"{name}_packed"], CODES)
        assert torch.equal(tensors[f"{name}_scale"].view(torch.bfloat16), SCALES)
    for name, tensors in arrived("mxfp4", "mxfp4"):
        assert torch.equal(tensors[f"{name}_blocks"], CODES)
        assert torch.equal(tensors[f"{name}_scales"].view(torch.float8_e8m0fnu).bfloat16(), SCALES)
    for name, tensors in arrived("nf4", None):
        assert torch.equal(tensors[name].view(torch.bfloat16), held("nf4").dequantised(torch.bfloat16))
