"""Quantised matrices on their way from real ranks, whose parts may cut a block, to an engine's shards."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

from nemo_rl.checkpointing.fp8 import dequantise, quantise
from nemo_rl.distributed.process_group import Membership
from nemo_rl.errors import RunError
from nemo_rl.kernels.quantised import QuantisedMatrix
from nemo_rl.models.fp8 import SCALE
from nemo_rl.models.quantised import Quantisation
from nemo_rl.models.table import COLUMNS, ROWS, Weight
from nemo_rl.refit.delta import DeltaDecoder, DeltaEncoder
from nemo_rl.refit.encoding import RefitEncoding
from nemo_rl.refit.plan import Destination, ShardIndex, find_holders, make_refit_plan
from nemo_rl.refit.receiver import Connection, Receiver
from nemo_rl.refit.source import WeightSource
from nemo_rl.refit.transports import buffer_bytes, view
from nemo_rl.refit.verification import Acknowledgement, ChecksumVerifier
from nemo_rl.refit.weight_sets import WeightSet
from tests.support.ranks import on_ranks

RANKS, MODEL, SHAPE = 4, WeightSet.MODEL, (384, 384)  # so two ranks cut one block, and four cut all three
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


class Source(WeightSource):
    def __init__(self, device, parts, form):
        self.member, self.device = Membership(dist.get_rank(), RANKS, None, False), device
        self._part, self._whole = ShardIndex(self.member.rank % parts, parts), held(form)

    def shard_indices(self):
        return dict.fromkeys(WEIGHTS, self._part)

    def tensor(self, name):
        def cut(tensor):
            return tensor.chunk(self._part.count, WEIGHTS[name].split)[self._part.index].contiguous().to(self.device)

        whole = self._whole
        return (
            cut(whole) if torch.is_tensor(whole) else QuantisedMatrix(whole.form, cut(whole.values), cut(whole.scales))
        )


def gathered(own):
    dist.all_gather_object(everyone := [None] * RANKS, own)
    return everyone


def refit(device, parts, shards, held_as, sent_as, powers_of_two=False):
    """What the workers got, after the refit's own verification."""
    source, weights, modules = Source(device, parts, held_as), list(WEIGHTS.values()), frozenset(["m0", "m1"])
    workers = [Destination(str(n), "cpu", shards=dict.fromkeys(modules, ShardIndex(n, shards))) for n in range(shards)]
    holders = find_holders(gathered(source.shard_indices()))
    encoding = RefitEncoding.of(weights, holders, "bfloat16", sent_as and Quantisation(sent_as, modules), powers_of_two)
    tensors, holders = encoding.tensors(weights, holders)
    plan = make_refit_plan(tensors, holders, workers, range(shards), RANKS, "bfloat16", 60_000)
    source.plan_refit({MODEL: plan}, {MODEL: encoding})
    shared, name, loaded = source.share_refit_buffer(), str(dist.get_rank()), {}
    delivery = plan.deliveries.get(name)
    receiver = delivery and Receiver(name, Connection({MODEL: delivery.buckets}, shared), device)
    sent = gathered(source.checksums(MODEL))
    for round_ in range(plan.rounds):
        source.stage(MODEL, round_)
        if receiver:
            receiver.receive(round_, lambda own: loaded.update((key, t.view(torch.uint8).clone()) for key, t in own))
    answer = Acknowledgement("e", 0, list(filter(None, gathered(receiver and receiver.receipt([])))))
    verifier = ChecksumVerifier(tensors, holders, workers)
    verifier.verify(0, sent, [answer])
    answer.receipts[0].received[0][1][0] ^= 1
    with pytest.raises(RunError, match="0 computed another checksum"):
        verifier.verify(1, sent, [answer])
    by_worker = gathered(loaded)[:shards]
    return (
        {
            t.name: (
                by_worker[0][t.name] if t.split is None else torch.cat([own[t.name] for own in by_worker], t.split)
            )
            for t in tensors
        }
        if dist.get_rank() == 0
        else None
    )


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


def test_a_delta_carries_a_matrix_of_an_odd_number_of_bytes():
    weight = Weight("m.weight", (3, 5), "m", dtype="float8_e4m3fn")
    plan = make_refit_plan([weight], {weight.name: [[0]]}, [Destination("w", "cpu")], [0], 1, "bfloat16", 1)
    (bucket,), encoder, decoder = plan.deliveries["w"].buckets, DeltaEncoder(), DeltaDecoder()
    ours, theirs = torch.zeros(2, buffer_bytes([bucket]), dtype=torch.uint8)
    for value in (1, 2):
        view(ours, bucket[0])[-1, -1] = value
        ((_, message),) = encoder.messages(0, ours, {"w": bucket})
        decoder.fill(0, theirs, bucket, message)
        assert view(theirs, bucket[0])[-1, -1].item() == value
