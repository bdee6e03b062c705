"""SFT, DPO and the reward model's loss: against TRL's trainers on the same batch, and every axis against one rank."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from nemo_rl.config.schema.offline import DpoConfig
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.packing import Packing, pack_sequences
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.losses.offline import BradleyTerryLoss, DpoLoss, SftLoss
from nemo_rl.models.table import SCORE_HEAD
from nemo_rl.planning.plan import make_plan
from nemo_rl.records.pairs import paired, scored_at_end
from nemo_rl.records.sampling import Sampling
from nemo_rl.records.trajectory import Sample
from tests.support.adapters import trained_adapter
from tests.support.models import gradients_by_stored_name, load_reference, reference_logprobs
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, on_checkpoint
from tests.support.training import Rank, total, whole, worst_error

PAIRS, BETA = 5, 0.3
DPO = {
    "dpo": {},
    "dpo averaged": {"preference_average_log_probs": True},
    "dpo with sft": {"sft_loss_weight": 0.2, "preference_loss_weight": 0.7},
}


def random_pairs(seed=0, count=PAIRS, length=None):
    """Token 0 is left out, as transformers would take it for padding."""
    rng = np.random.default_rng(seed)

    def tokens(count):
        return rng.integers(1, 100, count, dtype=np.int32)

    def sample(prompt, index):
        response = tokens(length if length and not index else rng.integers(1, 14))
        return Sample(prompt, response, np.ones(len(response), bool))

    prompts = [tokens(rng.integers(1, 24)) for _ in range(count)]
    return [[sample(prompt, index) for index in range(2)] for prompt in prompts]


def batch_and_loss(name, pairs, references):
    if name == "sft":
        samples = [chosen for chosen, _ in pairs]
        return samples, SftLoss(sum(len(sample.response) for sample in samples))
    if name == "rm":
        return list(map(scored_at_end, paired(pairs))), BradleyTerryLoss(len(pairs))
    samples = [sample.with_columns(reference=value) for sample, value in zip(paired(pairs), references, strict=True)]
    keys = {"reference_policy_kl_penalty": BETA, "val_global_batch_size": 1, "sft_average_log_probs": True}
    return samples, DpoLoss(DpoConfig(**keys, **DPO[name]), len(pairs))


def with_score_head(config):
    return make_plan(config.changed({"policy.reward_model_cfg.enabled": True}))


def ours(device, overrides, name, pairs, references):
    rank = Rank(device, overrides, with_score_head if name == "rm" else make_plan)
    samples, loss = batch_and_loss(name, pairs, references)
    evaluated = rank.trainer.evaluate(rank.share(samples), Sampling(), loss)
    trained = rank.trainer.forward_backward(rank.share(samples), Sampling(), loss)
    rank.trainer.optimizer.reduce_gradients()
    return evaluated, trained, rank.gradients(), rank.weights(), rank.held()


def outcome(ranks):
    evaluated, trained, gradients, weights, held = zip(*ranks, strict=True)
    assert total(evaluated).statistics == pytest.approx(total(trained).statistics, abs=1e-6)
    assert all(actual == predicted for actual, predicted in held)
    return total(trained).statistics, whole(gradients), whole(weights)


def trl_loss(name, model, reference, pairs, folder):
    import trl
    from datasets import Dataset

    tokenizer = Tokenizer(TokenizerConfig(name="bytes"), None).hf
    tokenizer.pad_token_id = model.config.pad_token_id = 0
    keys = {"output_dir": folder, "use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": []}
    keys |= {} if name == "rm" else {"router_aux_loss_coef": 0}
    ids = [(a.prompt.tolist(), a.response.tolist(), b.response.tolist()) for a, b in pairs]
    if name == "sft":
        rows = [{"input_ids": p + c, "labels": [-100] * len(p) + c} for p, c, _ in ids]
        kind, arguments = trl.SFTTrainer, {"args": trl.SFTConfig(**keys, loss_type="nll")}
    elif name == "rm":
        rows = [{"chosen_ids": p + c, "rejected_ids": p + r} for p, c, r in ids]
        kind, arguments = trl.RewardTrainer, {"args": trl.RewardConfig(**keys)}
    else:
        rows = [{"prompt_ids": p, "chosen_ids": c, "rejected_ids": r} for p, c, r in ids]
        losses = {
            "dpo": {"sigmoid": 1},
            "dpo averaged": {"sigmoid_norm": 1},
            "dpo with sft": {"sigmoid": 0.7, "sft": 0.2},
        }
        keys |= {"loss_type": list(losses[name]), "loss_weights": list(losses[name].values()), "beta": BETA}
        kind, arguments = trl.DPOTrainer, {"args": trl.DPOConfig(**keys), "ref_model": reference}
    takes_tokens = type("Trainer", (kind,), {"_prepare_dataset": lambda self, dataset, *_: dataset})
    trainer = takes_tokens(model, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **arguments)
    return trainer.compute_loss(model, trainer.data_collator(rows))


@pytest.mark.slow
def test_each_loss_and_its_gradients_are_trls(checkpoints, tmp_path):
    folder = checkpoints["deepseek-v3"]
    reference = load_reference(folder)
    with torch.no_grad():
        torch.manual_seed(0)
        for parameter in reference.parameters():
            parameter += torch.randn_like(parameter) / 100
    # TRL's SFT term is a mean over all chosen tokens, which is NeMo-RL's when the chosen responses are equally long.
    batches = {name: random_pairs(length=6 if name == "dpo with sft" else None) for name in ("sft", *DPO, "rm")}
    jobs = {}
    for name, pairs in batches.items():
        references = [reference_logprobs(reference, sample).mean().item() for sample in paired(pairs)]
        jobs[name] = ours, on_checkpoint(folder), name, pairs, references

    for name, ranks in on_ranks(1, jobs).items():
        statistics, gradients, weights = outcome(ranks)
        model = load_reference(folder)
        if name == "rm":
            model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
            model.score.weight.data.copy_(weights[SCORE_HEAD])
        loss = trl_loss(name, model, reference, batches[name], tmp_path)
        loss.backward()
        assert statistics["loss"] == pytest.approx(loss.item(), rel=1e-5), name
        assert worst_error(gradients, gradients_by_stored_name(model))[0] < 1e-4, name


LAYOUTS = {
    "tp2 cp2 ep2": megatron(tp=2, cp=2, ep=2),
    "pp2 dp2, unpacked": [*megatron(pp=2), "policy.sequence_packing.enabled=false", "policy.train_micro_batch_size=1"],
}


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [False, pytest.param(True, marks=pytest.mark.nightly)])
def test_every_axis_gives_one_ranks_loss_and_gradients(checkpoints, adapter):
    model = on_checkpoint(checkpoints["glm5"]) + trained_adapter() * adapter
    data = random_pairs(), np.linspace(-6, -5, 2 * PAIRS)
    names = ("sft", "dpo with sft", "rm")
    alone = on_ranks(1, {name: (ours, model, name, *data) for name in names})
    jobs = {(name, layout): (ours, model + keys, name, *data) for name in names for layout, keys in LAYOUTS.items()}
    for (name, layout), ranks in on_ranks(4, jobs).items():
        (statistics, gradients, _), (expected, expected_gradients, _) = outcome(ranks), outcome(alone[name])
        assert statistics == pytest.approx(expected, abs=1e-4), (name, layout)
        assert worst_error(gradients, expected_gradients)[0] < 1e-4, (name, layout)
        assert (SCORE_HEAD in gradients) == (name == "rm")


@pytest.mark.parametrize("seed", range(20))
def test_a_pair_is_in_one_micro_batch_with_its_prompt_once(seed):
    rng = np.random.default_rng(seed)
    pairs = random_pairs(seed, count=rng.integers(1, 12))
    pairs += [[replace(sample) for sample in pairs[0]]]  # a second pair with the same prompt
    packing = Packing(int(rng.integers(4, 80)), None) if seed % 2 else Packing(None, int(rng.integers(1, 4)))
    shards = pack_sequences(samples := paired(pairs), packing, ranks=rng.integers(1, 5))
    batches = [batch for shard in shards for batch in shard.micro_batches() if batch.samples]
    neighbours = [pair for batch in batches for pair in zip(batch.samples[::2], batch.samples[1::2], strict=True)]
    assert sorted(neighbours) == [(index, index + 1) for index in range(0, len(samples), 2)]
    needed = sum(len(a.prompt) - 1 + len(a.response) + len(b.response) for a, b in pairs)
    assert sum(len(batch.tokens) for batch in batches) == needed
