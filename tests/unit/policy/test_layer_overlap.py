"""What keeps a device busy: no layer makes the host wait, and a layer's collectives have computation behind them."""

import warnings
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl.policy.layers import collectives
from tests.support.adapters import EVERYTHING, trained_adapter
from tests.support.host_syncs import host_syncs
from tests.support.models import EVERY_FAMILY
from tests.support.ranks import on_ranks
from tests.support.recipes import REPLAY, megatron, on_checkpoint
from tests.support.training import SAMPLING, Rank, WeightedLoss

pytestmark = pytest.mark.slow

RECOMPUTE = megatron(activation_checkpointing="true")
ALLGATHER = megatron(moe_token_dispatcher_type="allgather")
# The model, the layout on two ranks, and how often the host waits in a micro-batch. The GLMs have three MoE layers.
DIVIDED = {
    "routed": ("glm4.5", megatron(cp=2, ep=2) + RECOMPUTE, 4),
    "replayed": ("glm5.2", megatron(cp=2, ep=2) + REPLAY + RECOMPUTE, 1),
    "gathered": ("glm4.7-flash", megatron(cp=2, ep=2, cp_comm_type="p2p") + REPLAY + ALLGATHER, 1),
    "traded": ("qwen3.5", megatron(cp=2, cp_comm_type="a2a", fine_grained_activation_offloading="true"), 0),
}
_PRODUCTS = ("mm", "bmm", "addmm", "_grouped_mm", "addcmul")


def one_pass(device, overrides):
    """A forward and backward pass over one micro-batch."""
    rank = Rank(device, [*overrides, "policy.sequence_packing.train_mb_tokens=512"])
    (batch,) = rank.share(rank.samples(1, groups=2))
    return lambda: (rank.trainer.forward_backward([batch], SAMPLING, WeightedLoss(10)), rank.trainer.step(1))


class ProductsBehind(TorchDispatchMode):
    """By collective, the matrix products that were queued between each launch and its wait."""

    def __init__(self):
        super().__init__()
        self.products, self.behind, self._name = 0, defaultdict(list), None

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        self.products += name in _PRODUCTS or "scaled_dot_product" in name
        self._name = arguments[0] if name == "_record_function_enter_new" else self._name
        return operation(*arguments, **keywords or {})

    def watching(self):
        watch = self

        class Watched(collectives.Collective):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.launch = watch._name, watch.products

            def wait(self):
                watch.behind[self.launch[0]].append(watch.products - self.launch[1])
                return super().wait()

        return mock.patch.object(collectives, "Collective", Watched)


def watch(device, overrides):
    run, products = one_pass(device, overrides), ProductsBehind()
    with host_syncs() as found, products, products.watching():
        run()
    return found, dict(products.behind)


@pytest.fixture(scope="module")
def on_two_ranks(checkpoints):
    jobs = {name: (watch, on_checkpoint(checkpoints[family]) + own) for name, (family, own, _) in DIVIDED.items()}
    return on_ranks(2, jobs)


@pytest.mark.parametrize(
    "line",
    [
        "x.sum().item()",
        "x.tolist()",
        "x.nonzero()",
        "x[x > 0]",
        "x[[0, 1]]",
        "x.new_tensor(1)",
        "x.repeat_interleave(x)",
    ],
)
def test_a_wait_in_a_layer_is_found(line):
    with host_syncs() as found:
        eval(compile(line, "nemo_rl/policy/layers/example.py", "eval"), {"x": torch.arange(3)})
    assert found


@pytest.mark.parametrize("case", DIVIDED)
def test_the_host_waits_only_to_learn_the_experts_counts(on_two_ranks, case):
    for found, _ in on_two_ranks[case]:
        assert found == Counter({("moe_traffic.py:exchange_counts", "cpu"): DIVIDED[case][2]})


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *((case, f"expert {way}") for case in ("routed", "gathered") for way in ("dispatch", "combine")),
        ("routed", "key gather"),
        ("gathered", "key ring"),
    ],
)
def test_products_are_queued_behind_every_launch_in_both_passes(on_two_ranks, case, name):
    for _, behind in on_two_ranks[case]:
        backward = behind[f"{name}, backward"]
        exposed = len(backward) // 3 * (name == "key ring")  # each layer's last gradient, on its way home
        assert behind[name] and all(behind[name]) and backward and backward.count(0) == exposed


def test_latents_are_gathered_behind_the_projection_of_the_queries(on_two_ranks):
    for _, behind in on_two_ranks["replayed"]:
        assert behind["key gather"].count(0) == 2  # the keys of the two indexers
        assert len(behind["key gather, backward"]) == 4 and all(behind["key gather, backward"])


@pytest.mark.nightly
def test_no_family_makes_the_host_wait_on_one_rank(checkpoints):
    cases = {family: on_checkpoint(checkpoints[family]) for family in EVERY_FAMILY}
    cases["lora"] = cases["glm5.2"] + trained_adapter(target_modules=EVERYTHING) + REPLAY
    cases["mtp"] = cases["glm5.2"] + megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)
    results = on_ranks(1, {name: (watch, own) for name, own in cases.items()})
    assert {name: found for name, ((found, _),) in results.items() if found} == {}


def waits_on_a_gpu(device, overrides):
    run = one_pass(device, [*overrides, "policy.precision=bfloat16"])
    run()  # compiles the kernels
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        run()
        torch.cuda.set_sync_debug_mode("default")
    paths = (Path(warning.filename) for warning in caught if "synchronizing" in str(warning.message))
    return Counter(path.name for path in paths if path.parent.name in ("layers", "kernels"))


@pytest.mark.gpu
def test_on_a_gpu_the_host_waits_only_to_learn_the_experts_counts(checkpoints):
    jobs = {name: (waits_on_a_gpu, on_checkpoint(checkpoints[f]) + own) for name, (f, own, _) in DIVIDED.items()}
    expected = {name: [Counter({"moe_traffic.py": waits})] * 2 for name, (*_, waits) in DIVIDED.items()}
    assert on_ranks(2, jobs, "nccl") == expected
