from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl.errors import RunError
from nemo_rl.models.model import read_model
from nemo_rl.refit.checksum import PieceChecksums, checksums, digests
from nemo_rl.refit.checksum_triton import positional_sums
from nemo_rl.refit.plan import Destination
from nemo_rl.refit.receiver import Receipt
from nemo_rl.refit.signals import SignalListener
from nemo_rl.refit.table import Inventory
from nemo_rl.refit.verification import Acknowledgement, ChecksumVerifier
from tests.support.recipes import tiny
from tests.unit.kernels.cases import gpu, interpreted

WEIGHTS = read_model(tiny().policy).weights

on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=gpu)]
)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_sees_every_change_and_every_move(device, dtype):
    torch.manual_seed(0)
    original = torch.randn(101, 101).to(device, dtype)
    signs, last_bit = original.clone(), original.clone()
    signs[0, 1:4:2] *= -1
    last_bit.view(torch.uint8)[-1, -1] ^= 1
    variants = [original, original.T, original.flip(0), original.roll(2), signs, last_bit, original * 0]
    assert len(set(checksums(variants, original.device))) == len(variants)
    assert len(set(positional_sums(own.contiguous() for own in variants).tolist())) == len(variants)
    elsewhere = torch.cat([original.new_zeros(1), original.flatten()])[1:]
    assert len(set(checksums([original, elsewhere, original.T.contiguous().T], original.device))) == 1
    original.untyped_storage().resize_(0)  # offloading must still be possible


@on_each_device
@pytest.mark.parametrize("batch_bytes", [1, 70_000, 2**28])
def test_the_gpus_checksum_is_its_formula_in_exact_integers(monkeypatch, device, batch_bytes):
    def factor(position):
        mixed = signed((position + 1) * 0x2545F4914F6CDD1D)
        return (mixed ^ mixed >> 29) * 0x369DEA0F31A53F85 | 1

    def signed(number):
        return (number + 2**63) % 2**64 - 2**63

    def formula(own):
        words = np.pad(own, (0, -len(own) % 4)).view(np.int32).tolist()
        return signed(sum(word * factor(at % 4096) * factor(4096 + at // 4096) for at, word in enumerate(words)))

    monkeypatch.setattr("nemo_rl.refit.checksum_triton._BATCH_BYTES", batch_bytes)
    data = np.random.default_rng(0).integers(256, size=300_009, dtype=np.uint8)
    spans = [slice(*own) for own in [(0, 0), (0, 3), (2, 10), (0, 65_536), (4, 65_544), (1, 300_001), (8, 12)]]
    on_device = torch.tensor(data, device=device)
    assert positional_sums(on_device[span] for span in spans).tolist() == [formula(data[span]) for span in spans]


@gpu
def test_a_checksum_reaches_words_beyond_32_bit_offsets():
    data = torch.zeros(2**31 + 5, dtype=torch.int32, device="cuda")
    assert checksums([data], data.device) == [0]
    data[-1] = 1
    assert checksums([data], data.device) != [0]


def summed(pieces, value=1):
    return PieceChecksums(np.array(pieces, int), np.full(len(pieces), value))


def verifier_and_truth():
    """The worker has every tensor but those of layer 0, each in one piece."""
    worker = Destination("w", "cpu", absent_layers=frozenset([0]))
    verifier = ChecksumVerifier(Inventory(WEIGHTS, {w.name: [[0, 1]] for w in WEIGHTS}, [worker], 2, "float32"))
    kept = [number for number, weight in enumerate(WEIGHTS) if weight.layer != 0]
    return verifier, [summed(range(len(WEIGHTS))) for _ in range(2)], Receipt("w", summed(kept), {}, {})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda pieces: summed(pieces[:-1]), "w never received lm_head.weight"),
        (lambda pieces: summed([*pieces, pieces[-1]]), "more than one copy of lm_head.weight"),
        (lambda pieces: summed([*pieces, 1]), "should not have received model.layers.0"),
        (lambda pieces: summed(pieces, 2), r"another checksum .* and \d+ more"),
    ],
)
def test_a_receipt_must_match_what_was_sent(change, expected):
    verifier, sent, receipt = verifier_and_truth()
    with pytest.raises(RunError, match=expected):
        verifier.verify(
            3, sent, [Acknowledgement("e", 3, [replace(receipt, received=change(receipt.received.pieces))])]
        )


def test_versions_replicas_and_silent_workers():
    verifier, sent, receipt = verifier_and_truth()
    with pytest.raises(RunError, match="acknowledged version 2"):
        verifier.verify(3, sent, [Acknowledgement("e", 2, [receipt])])
    with pytest.raises(RunError, match="w gave no receipt"):
        verifier.verify(3, sent, [Acknowledgement("e", 3, [])])
    sent[1].sums[-1] = 9
    with pytest.raises(RunError, match="ranks 0 and 1 hold different values of lm_head"):
        verifier.verify(3, sent, [Acknowledgement("e", 3, [receipt])])


def test_a_sender_takes_signals_only_from_its_worker_and_an_abort_ends_both_waits():
    listener = SignalListener("127.0.0.1")
    stray, worker = replace(listener.address, token=bytes(16)).connect(), listener.address.connect()
    (sender := listener.accept()).give()
    worker.wait()
    sender.abort()
    for end in (stray, sender, worker):
        with pytest.raises(RunError, match="other end of the refit is gone"):
            end.wait()


UP, FUSED = "model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.gate_up_proj.weight"
OTHER = "model.layers.11.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("loaded", "held", "is_stale"),
    [  # by worker, the checksums after a refit; before it, all were 0
        ([{UP: 1, OTHER: 1}], [{FUSED: 0, OTHER: 1}], True),
        ([{UP: 0, OTHER: 1}], [{FUSED: 0, OTHER: 1}], False),
        ([{UP: 1}, {UP: 1}], [{FUSED: 0}, {FUSED: 1}], False),  # the change lies in one worker's half
        ([{UP: 1}, {OTHER: 1}], [{FUSED: 0}, {OTHER: 1}], True),  # pipeline stages
        ([{UP: 1}], [{"blocks.1.ffn": 1}], False),
        ([{UP: 1}], [{"blocks.1.ffn": 0}], True),
    ],
)
def test_a_block_is_stale_when_it_was_handed_new_values_and_none_of_its_parameters_changed(loaded, held, is_stale):
    verifier = ChecksumVerifier(Inventory([], {}, [Destination(str(n), "cpu") for n in range(len(held))], 1, "float32"))

    def refit(version):
        sides = [[digests((name, n * version) for name, n in own.items()) for own in side] for side in (loaded, held)]
        receipts = [Receipt(str(index), summed([]), *own) for index, own in enumerate(zip(*sides, strict=True))]
        verifier.verify(version, [summed([])], [Acknowledgement("e", version, receipts)])

    refit(0)
    with pytest.raises(RunError, match="weights in layer 1's MLP: it") if is_stale else nullcontext():
        refit(1)
