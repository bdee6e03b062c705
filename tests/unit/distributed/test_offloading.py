import random

import pytest
import torch

from nemo_rl.distributed.offloading import Offloader


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(8))
def test_whatever_the_order_of_its_calls_the_latest_values_come_back(device, seed):
    rng = random.Random(seed)
    tensors = [torch.zeros(rng.randint(1, 3_000_000 if device == "cuda" else 99), device=device) for _ in range(6)]
    offloader, share, total = Offloader(tensors), rng.choice([0.1, 0.5, 1]), sum(own.nbytes for own in tensors)
    for step in range(1, 9):
        for index, tensor in enumerate(tensors):
            tensor.add_(index)
        if rng.random() < 0.5:
            offloader.start_copy(share)
        for _ in range(rng.randint(0, 2)):
            offloader.offload(share)
            kept = [own.untyped_storage().nbytes() for own in tensors]
            assert sum(kept) <= (1 - share) * total
            torch.full((total,), 7, dtype=torch.uint8, device=device)  # takes the memory that was freed
        if rng.random() < 0.5:
            offloader.start_reload()
        offloader.reload()
        assert all((tensor == step * index).all() for index, tensor in enumerate(tensors))


def test_only_the_share_that_is_asked_for_leaves_and_constants_are_copied_once():
    tensors = [torch.ones(10) for _ in range(10)]
    offloader = Offloader(tensors, constant=True)
    for _ in range(2):
        offloader.offload(0.25)
        assert [own.untyped_storage().nbytes() for own in tensors] == [0] * 3 + [40] * 7
        offloader.reload()
        assert tensors[0].sum() == 10
        tensors[0].zero_()  # which a second copy would keep
