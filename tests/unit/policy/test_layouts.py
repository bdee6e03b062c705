"""Every layout against one rank. With --nccl the same matrix runs on this machine's GPUs."""

from functools import cache

import numpy as np
import pytest
import torch

from nemo_rl.planning.memory import Offload
from nemo_rl.records.sampling import Sampling
from tests.support.adapters import EVERYTHING, trained_adapter
from tests.support.ranks import on_ranks
from tests.support.recipes import FSDP, REPLAY, SMALL_BUCKETS, megatron, on_checkpoint
from tests.support.training import SAMPLING, Outcome, Rank, two_updates, whole, worst_error

pytestmark = pytest.mark.slow

MTP = megatron(mtp_num_layers=1, mtp_loss_scaling_factor=0.3)
ALLGATHER = megatron(moe_token_dispatcher_type="allgather")
RECOMPUTE = megatron(activation_checkpointing="true")
OFFLOAD = megatron(
    optimizer="{optimizer_cpu_offload:true,optimizer_offload_fraction:0.7}", fine_grained_activation_offloading="true"
)
UNPACKED = ["policy.sequence_packing.enabled=false", "policy.train_micro_batch_size=2"]
# The checkpoint, what changes the function, and how the targets are scored.
MODELS = {
    "llama": ("llama", [], SAMPLING),
    "tied": ("qwen2", [], SAMPLING),
    "filtered": ("qwen3", [], Sampling(0.7, top_p=0.9, top_k=100)),
    "glm": ("glm5.2", [], SAMPLING),
    "random": ("glm5.2", ["policy.random_init=true"], SAMPLING),
    "glm+mtp": ("glm5.2", MTP, SAMPLING),
    "flash+mtp": ("glm4.7-flash", MTP, SAMPLING),
    "lora": ("glm5.2", trained_adapter(target_modules=EVERYTHING), SAMPLING),
    "shared lora": (
        "glm5.2",
        trained_adapter(target_modules=EVERYTHING, expert_layout="shared_outer") + REPLAY,
        SAMPLING,
    ),
    "tied lora": ("qwen2", trained_adapter(), SAMPLING),
    "head lora": ("qwen2", trained_adapter(target_modules="lm_head"), SAMPLING),
    "replay": ("glm5.2", REPLAY + MTP, SAMPLING),
}
CASES = {
    "unpacked": (1, "glm", UNPACKED),
    "recompute": (1, "glm+mtp", RECOMPUTE),
    "selective recompute": (
        1,
        "glm",
        RECOMPUTE + megatron(recompute_granularity="selective", recompute_modules="[core_attn,moe]"),
    ),
    "offload": (1, "glm", OFFLOAD),
    "chunked head": (1, "filtered", ["policy.logprob_chunk_size=5"]),
    "dp2": (2, "glm", []),
    "dp2 plain optimizer": (2, "glm", megatron(**{"optimizer.use_distributed_optimizer": "false"})),
    "tp2": (2, "glm", megatron(tp=2)),
    "tp2 tied": (2, "tied", megatron(tp=2)),
    "tp2 filtered": (2, "filtered", [*megatron(tp=2), "policy.logprob_chunk_size=5"]),
    "pp2": (2, "glm", megatron(pp=2)),
    "pp2 uneven tied": (2, "tied", megatron(pp=2, first=1)),
    "pp2 uneven mtp": (2, "flash+mtp", megatron(pp=2, first=3)),
    "cp2": (2, "glm", megatron(cp=2)),
    "cp2 llama": (2, "llama", megatron(cp=2)),
    "ep2": (2, "glm", megatron(ep=2)),
    "ep2 allgather": (2, "glm", megatron(ep=2) + ALLGATHER),
    "etp2": (2, "glm", megatron(etp=2)),
    "tp2 ep2 random": (2, "random", megatron(tp=2, ep=2)),
    "tp2 dp2 ep4": (4, "glm", megatron(tp=2, ep=4) + RECOMPUTE),
    "tp2 dp2 ep2 etp2": (4, "glm", megatron(tp=2, ep=2, etp=2) + UNPACKED),
    "tp2 cp2 ep2 etp2 allgather": (4, "glm+mtp", megatron(tp=2, cp=2, ep=2, etp=2) + ALLGATHER),
    "pp2 dp2 ep2 mtp": (4, "flash+mtp", megatron(pp=2, first=1, ep=2)),
    "tp2 pp2 tied": (4, "tied", megatron(tp=2, pp=2)),
    "pp2 cp2 filtered": (4, "filtered", megatron(pp=2, cp=2) + RECOMPUTE),
    "pp4": (4, "llama", megatron(pp=4)),
    "tp2 pp2 cp2 ep4 mtp": (8, "glm+mtp", megatron(tp=2, pp=2, cp=2, ep=4) + RECOMPUTE),
    "tp2 pp2 cp2 ep4 uneven mtp": (8, "flash+mtp", megatron(tp=2, pp=2, cp=2, ep=4, first=3) + ALLGATHER),
    "dp8 with idle ranks": (8, "glm", megatron(ep=8)),
    "lora offload": (1, "lora", OFFLOAD + RECOMPUTE),
    "lora tp2 tied": (2, "tied lora", megatron(tp=2)),
    "lora pp2 tied": (2, "tied lora", megatron(pp=2)),
    "lora pp2 with a bare stage": (2, "head lora", megatron(pp=2)),
    "replay unpacked": (1, "replay", UNPACKED),
    "replay tp2 cp2 ep2": (4, "replay", megatron(tp=2, cp=2, ep=2) + RECOMPUTE),
    "replay pp2 dp2 ep2": (4, "replay", megatron(pp=2, ep=2) + ALLGATHER),
    "dp2 in buckets": (2, "glm+mtp", SMALL_BUCKETS + RECOMPUTE),
    "pp2 dp2 tied in buckets": (4, "tied", megatron(pp=2) + SMALL_BUCKETS),
    "interleaved": (2, "tied", megatron(pp=2, vp=2)),
    "interleaved without overlap": (2, "llama", megatron(pp=2, vp=2, overlap_p2p_comm="false") + UNPACKED),
    "interleaved lora": (2, "shared lora", megatron(pp=2, layout="'E|t*2|t*2|L'")),
    "interleaved replay dp2 ep2": (4, "replay", megatron(pp=2, ep=2, layout="'E|t*2|t*2|mL'") + SMALL_BUCKETS),
    "interleaved tp2 uneven mtp": (4, "flash+mtp", megatron(pp=2, tp=2, layout="'Et|tt|t|L'") + RECOMPUTE),
    "interleaved pp3": (3, "llama", megatron(pp=3, layout="'E|(t|)*4L'")),
    "fsdp": (2, "llama", FSDP + OFFLOAD),
    "fsdp with uneven rows": (3, "tied", FSDP + RECOMPUTE),
    "fsdp tp2": (4, "filtered", FSDP + megatron(tp=2)),
    "fsdp with idle ranks": (8, "tied", FSDP),
    "interleaved pp2 cp2 dp2 tied": (8, "tied", megatron(pp=2, vp=2, cp=2) + SMALL_BUCKETS),
    "fsdp cp2": (4, "tied", FSDP + megatron(cp=2)),
}
for model in ("lora", "shared lora"):
    CASES |= {f"{model} {axis}2": (2, model, megatron(**{axis: 2})) for axis in ("tp", "ep", "pp", "cp")}
    CASES[f"{model} tp2 dp2 ep2 etp2"] = (4, model, megatron(tp=2, ep=2, etp=2))
    CASES[f"{model} tp2 pp2 cp2 ep2"] = (8, model, megatron(tp=2, pp=2, cp=2, ep=2) + RECOMPUTE)
each_case = pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.nightly] * (ranks in (3, 8))) for name, (ranks, *_) in CASES.items()]
)


@pytest.fixture(scope="module")
def launch(request, checkpoints):
    device = "nccl" if request.config.getoption("--nccl") else "cpu"

    def job(model, overrides=()):
        family, own, sampling = MODELS[model]
        return two_updates, [*on_checkpoint(checkpoints[family]), *own, *overrides], sampling

    @cache
    def results(ranks):
        jobs = {name: job(*case) for name, (count, *case) in CASES.items() if count == ranks}
        return on_ranks(
            ranks, jobs | ({("alone", model): job(model) for model in MODELS} if ranks == 1 else {}), device
        )

    return results


@each_case
def test_matches_one_rank(launch, case):
    count, model, _ = CASES[case]
    ranks, alone = launch(count)[case], launch(1)["alone", model]
    start = whole([alone[0]["start"]])
    assert worst_error(whole(rank["start"] for rank in ranks), start)[0] == 0
    for step in (1, 2):
        actual, expected = (Outcome.of([rank[step] for rank in run]) for run in (ranks, alone))
        assert actual.loss == pytest.approx(expected.loss, abs=1e-5)
        assert actual.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4)
        for sample, logprobs in expected.logprobs.items():
            np.testing.assert_allclose(actual.logprobs[sample], logprobs, atol=1e-4)
        assert worst_error(actual.gradients, expected.gradients)[0] < 1e-4
        assert worst_error(actual.weights, expected.weights, start)[0] < 1e-3


@each_case
def test_each_rank_holds_exactly_what_check_predicts(launch, case):
    actual, predicted = zip(*(rank["held"] for rank in launch(CASES[case][0])[case]), strict=True)
    assert actual == predicted


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "top_k"), [("glm", 64), ("lora", 64), ("replay", 8), ("shared lora", 8)])
def test_over_nccl_each_axis_gives_one_ranks_gradients(checkpoints, model, top_k):
    """In bfloat16, a layout must be as close to float32 as one rank is.

    With a `top_k` of 8, attention gathers. bfloat16 would select other keys there, and so could show nothing.
    """
    shape = {"longest_prompt": 300, "groups": 6}
    base = [*on_checkpoint(checkpoints["glm5.2"]), *MODELS[model][1], f"+policy.hf_config_overrides.index_topk={top_k}"]
    base += [
        "policy.max_total_sequence_length=400",
        "policy.sequence_packing={train_mb_tokens:800,logprob_mb_tokens:800}",
    ]

    def outcomes(ranks, precision, **layouts):
        jobs = {
            k: (two_updates, [*base, f"policy.precision={precision}", *v], SAMPLING, shape) for k, v in layouts.items()
        }
        return {k: Outcome.of([rank[1] for rank in run]) for k, run in on_ranks(ranks, jobs, "nccl").items()}

    def distance(outcome, exact):
        flat = [
            torch.cat([own.gradients[name].flatten() for name in sorted(own.gradients)]) for own in (outcome, exact)
        ]
        return float((flat[0] - flat[1]).norm() / flat[1].norm())

    layouts = {axis: megatron(**{axis: 2}) for axis in ("tp", "pp", "cp", "ep", "etp")} | {"dp": []}
    exact, limits = outcomes(1, "float32", alone=[])["alone"], {"float32": 1e-3}
    if top_k > 8:
        limits["bfloat16"] = 1.5 * distance(outcomes(1, "bfloat16", alone=[])["alone"], exact)
    for precision, limit in limits.items():
        for axis, outcome in outcomes(2, precision, **layouts).items():
            print(f"{axis} 2 in {precision}: {distance(outcome, exact):.2e}, against a limit of {limit:.2e}")
            assert distance(outcome, exact) < limit


def memory_and_outcome(device, overrides):
    """The bytes that the policy frees as it leaves the device, and that a forward pass keeps for the backward one."""
    rank, shape, kept = Rank(device, overrides), {"longest_prompt": 300, "groups": 8}, []
    rank.update(1, **shape)
    between = torch.cuda.memory_allocated()
    rank.trainer.offload(Offload(1, True))
    freed = between - torch.cuda.memory_allocated()
    rank.trainer.reload()
    rank.trainer.model.register_forward_hook(lambda *_: kept.append(torch.cuda.memory_allocated() - between))
    record = rank.update(2, **shape)
    return {"freed": freed, "pass": max(kept)}, record


@pytest.mark.gpu
def test_offloading_frees_the_device_and_changes_nothing(checkpoints):
    base = [*on_checkpoint(checkpoints["glm5.2"]), "policy.precision=bfloat16", "policy.max_total_sequence_length=400"]
    base += ["policy.sequence_packing={train_mb_tokens:4000,logprob_mb_tokens:4000}"]
    everything = [*OFFLOAD, *megatron(optimizer="{optimizer_offload_fraction:1}")]
    jobs = {"plain": (memory_and_outcome, base), "offloaded": (memory_and_outcome, base + everything)}
    ((plain, expected),), ((offloaded, actual),) = on_ranks(1, jobs, "nccl").values()
    print(plain, offloaded)
    assert worst_error(Outcome.of([actual]).weights, Outcome.of([expected]).weights)[0] == 0
    trained = sum(tensor.numel() for tensor in Outcome.of([expected]).gradients.values())
    assert plain["freed"] >= 14 * trained and 2 * trained <= offloaded["freed"] < 3 * trained
    assert offloaded["pass"] < plain["pass"] / 2
