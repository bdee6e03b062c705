"""Whole runs on a quantised base, against the same runs on a checkpoint of its dequantised values."""

import pytest
import torch
from tinker import AdamParams, ModelInput

from tests.support import one_process
from tests.support.adapters import in_peft
from tests.support.quantised import projections, quantised_copies
from tests.support.recipes import TINY, lora, on_checkpoint, read_metrics, series, train
from tests.support.server import Server, datum, examples, logprobs_of, returned

ADAPTER = lora(target_modules="[o_proj,kv_b_proj,gate_up_proj]")
_ONLINE = "num_prompts_per_step:4,val_at_start:false,val_at_end:false"
_OFFLINE = ["policy.train_global_batch_size=8"]
# The recipe, what shortens it, and the metrics to compare.
RUNS = {
    "grpo": (TINY, [f"grpo={{{_ONLINE}}}", "loss_fn.reference_policy_kl_penalty=0.1"], ["train/kl_penalty"]),
    "sft": ("sft-glm5.2-tiny-1n0g-megatron", ["sft.val_batches=1", *_OFFLINE], []),
    "dpo": ("dpo-glm5.2-tiny-1n0g-megatron", ["dpo.val_batches=1", *_OFFLINE], []),
    "rm": ("rm-glm5.2-tiny-1n0g-megatron", ["rm.val_batches=1", "policy.max_total_sequence_length=256", *_OFFLINE], []),
    "ppo": (
        "ppo-glm5.2-tiny-1n0g-megatron-lora",
        [f"ppo={{{_ONLINE},policy_training_start_step:0}}", "value.train_global_batch_size=4"],
        ["critic/loss", "critic/grad_norm"],
    ),
}
_OF_ROLLOUTS = ["env.letters.reward=tests.support.mishaps.parity", "policy.generation.colocated.offload_policy=true"]


@pytest.fixture(scope="module")
def in_nf4(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nf4")
    return quantised_copies(checkpoints["glm5.2"], folder, "nf4", False, projections("indexer|eh_proj"))


def training(algorithm, folder, model, form, steps):
    recipe, overrides, _ = RUNS[algorithm]
    overrides = [*overrides, *_OF_ROLLOUTS * (algorithm in ("grpo", "ppo")), f"{algorithm}.max_num_steps={steps}"]
    saving = f"checkpointing={{enabled:true,checkpoint_dir:'{folder}/saved',metric_name:null}}"
    base = [*on_checkpoint(model), *ADAPTER, *lora(base_precision=form)]
    return one_process.training(folder, *overrides, saving, *base, recipe=recipe)


@pytest.mark.nightly
@pytest.mark.parametrize("algorithm", RUNS)
def test_a_resumed_run_follows_the_run_on_the_dequantised_model(in_nf4, tmp_path, algorithm):
    one_process.run(*training(algorithm, tmp_path / "plain", in_nf4[1], "null", 2))
    one_process.run(*training(algorithm, tmp_path / "nf4", in_nf4[0], "nf4", 1))
    assert "Resumed from" in one_process.run(*training(algorithm, tmp_path / "nf4", in_nf4[0], "nf4", 2)).stdout
    for name in ("train/loss", "train/grad_norm", *RUNS[algorithm][2]):
        ours, expected = (series(read_metrics(tmp_path / run), name) for run in ("nf4", "plain"))
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-6) and expected[1], name


@pytest.mark.nightly
def test_eval_gives_the_responses_of_the_dequantised_model(in_nf4, tmp_path):
    responses = []
    for model, form in zip(in_nf4, ("nf4", "null"), strict=True):
        one_process.run(*(arguments := training("grpo", tmp_path / form, model, form, 1)))
        one_process.run("eval", *arguments[1:], "grpo.max_val_samples=16", f"--checkpoint={tmp_path}/{form}/saved")
        responses.append((tmp_path / form / "eval_001" / "responses.jsonl").read_text())
    assert responses[0] == responses[1] != ""


@pytest.mark.nightly
def test_the_server_trains_and_samples_on_the_dequantised_values(in_nf4, tmp_path):
    with Server(in_nf4[0], tmp_path, *lora(base_precision="nf4")) as server:
        trainer, data, tokens = server.trainer(), examples(0), list(range(5, 17))
        trainer.forward_backward(data, "cross_entropy")
        trainer.optim_step(AdamParams(learning_rate=1e-2))
        state = trainer.save_state("one").result().path
        loaded = server.service().create_training_client_from_state(state).result()
        model = in_peft(in_nf4[1], server.export(trainer))
        expected = torch.cat([logprobs_of(model, own) for own in data])
        torch.testing.assert_close(returned(loaded.forward(data, "cross_entropy")), expected, atol=1e-4, rtol=0)
        sampler = trainer.save_weights_and_get_sampling_client().result()
        _, *scores = sampler.compute_logprobs(ModelInput.from_ints(tokens)).result()
        expected = logprobs_of(model, datum(tokens[:-1], target_tokens=tokens[1:]))
        assert scores == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.nightly
@pytest.mark.parametrize("form", ["int4", "nf4"])
def test_the_tiny_glm_learns_on_a_base_in_4_bits(tmp_path, form):
    stops = "grpo={val_period:5,stop_at_validation_metric:reward,stop_at_validation_threshold:0.8}"
    one_process.run(*one_process.training(tmp_path, stops, *lora(base_precision=form), recipe=f"{TINY}-lora"))
    reward = series(read_metrics(tmp_path), "validation/reward")
    assert reward[0] < 0.2 and reward[-1] >= 0.8


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int4", "nf4"])
def test_smollm2_learns_to_add_on_a_base_in_4_bits(tmp_path, form):
    overrides = ["checkpointing.enabled=false", *lora(base_precision=form)]
    metrics = train(tmp_path, *overrides, recipe="grpo-smollm2-135m-1n1g-megatron-lora")
    accuracy = series(metrics, "validation/accuracy")
    assert accuracy[0] < 0.3 and accuracy[-1] >= accuracy[0] + 0.3


@pytest.mark.nightly
@pytest.mark.parametrize("kl_penalty", [0, 0.1])
def test_every_target_is_probed_in_a_run_that_goes_on_with_an_earlier_adapter(in_nf4, tmp_path, kl_penalty):
    one_process.run(*training("sft", tmp_path / "sft", in_nf4[0], "nf4", 2))
    later = training("grpo", tmp_path / "grpo", tmp_path / "sft" / "saved", "nf4", 1)
    result = one_process.run(*later, f"loss_fn.reference_policy_kl_penalty={kl_penalty}")
    assert "apply adapters on 8 of 8 kinds" in result.stdout
