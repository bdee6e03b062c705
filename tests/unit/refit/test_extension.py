import pickle
from types import SimpleNamespace

import pytest
import torch

from nemo_rl.generation.engine import LoadSpec
from nemo_rl.models.fp8 import SCALE
from nemo_rl.models.table import Weight
from nemo_rl.refit.plan import Destination, make_refit_plan
from nemo_rl.refit.receiver import Connection
from nemo_rl.refit.transports import SharedBuffer, view
from nemo_rl.refit.weight_sets import WeightSet


@pytest.mark.vllm
@pytest.mark.parametrize("is_e8m0", [False, True])
def test_fp8_scales_are_powers_of_two_where_vllm_would_make_them_so(monkeypatch, is_e8m0):
    from nemo_rl.generation.vllm import extension

    monkeypatch.setattr(extension, "is_deep_gemm_e8m0_used", lambda: is_e8m0)
    weight, cpu, loaded = Weight("m.weight", (128, 128), "m"), torch.device("cpu"), {}
    (buckets,) = make_refit_plan(
        [weight], {weight.name: [[0]]}, [Destination("w", "cpu")], [0], 1, "bfloat16", 1
    ).buckets_by_rank
    buffer, shared = SharedBuffer.create(2 * weight.size, cpu)
    view(buffer, buckets[0][0]).fill_(1)
    transfer = object.__new__(extension.VerifiedTransfer)
    transfer.name, transfer.device, transfer._load = "w", cpu, loaded.update
    transfer._experts = extension.ExpertPlacementCheck()
    told = {"w": Connection({WeightSet.MODEL: buckets}, shared)}, LoadSpec(fp8_modules=frozenset(["m"]))
    transfer.init_transfer_engine(SimpleNamespace(pickled=pickle.dumps(told)))
    transfer.receive_weights(SimpleNamespace(index=0))
    assert loaded[weight.name + SCALE].item() == pytest.approx(1 / 256 if is_e8m0 else 1 / 448)
