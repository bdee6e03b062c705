"""The loss against the formulas, written out a token at a time in float64."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from nemo_rl.config.schema.loss import LossConfig
from nemo_rl.losses.interface import LossOutputs, ScoredTokens, SplitSamples
from nemo_rl.losses.objective import Objective
from nemo_rl.policy.spec import PassResult

CORRECTED = {"use_importance_sampling_correction": True}
BOUNDS = CORRECTED | {"truncated_importance_sampling_ratio": 1.2, "truncated_importance_sampling_ratio_min": 0.9}
GSPO = {"sequence_level_importance_ratios": True, "token_level_loss": False}
SETTINGS = [
    {},
    {"reference_policy_kl_penalty": 0},
    {"token_level_loss": False},
    {"ratio_clip_max": 0.28, "ratio_clip_c": 1.5},
    {"reference_policy_kl_type": "k1", "reference_policy_kl_penalty": 0.5},
    {"reference_policy_kl_type": "k2", "use_on_policy_kl_approximation": True},
    {"kl_input_clamp_value": 0.3, "kl_output_clamp_value": 0.045, "reference_policy_kl_penalty": 1},
    {"use_cispo": True},
    {"disable_ppo_ratio": True},
    {"positive_example_nll_weight": 0.3},
    GSPO,
    GSPO | CORRECTED,
    GSPO | BOUNDS | {"truncated_importance_sampling_type": "tis"},
    CORRECTED,
    CORRECTED | {"truncated_importance_sampling_type": "tis", "truncated_importance_sampling_ratio": 1.1},
    *(BOUNDS | {"truncated_importance_sampling_type": kind} for kind in ("tis", "icepop", "seq-mask-tis")),
]


@dataclass
class Response:
    current: torch.Tensor
    columns: dict


def responses(seed):
    generator, result = torch.Generator().manual_seed(seed), []
    for length, advantage in zip((1, 3, 7, 4, 9, 2), (1.5, -0.7, 0.3, -2.0, 0.0, -1.0), strict=True):
        current, *noise = torch.randn(4, length, generator=generator, dtype=torch.float64) * 0.4
        columns = {name: current - 2 + own for name, own in zip(("old", "sampler", "reference"), noise, strict=True)}
        columns |= {"advantage": current * 0 + advantage, "positive": current * 0 + (advantage > 0)}
        result.append(Response((current - 2).requires_grad_(), columns))
    return result


def run(config, batch, splits):
    positive = int(sum(response.columns["positive"].sum() for response in batch))
    loss, results = Objective(config, sum(len(r.current) for r in batch), len(batch), positive), []
    for start, stop in itertools.pairwise(splits):
        part, nothing = batch[start:stop], batch[0].current[:0]
        current = torch.cat([nothing, *(response.current for response in part)])
        columns = {name: torch.cat([nothing.detach(), *(r.columns[name] for r in part)]) for name in batch[0].columns}
        owners = torch.tensor([index for index, r in enumerate(part) for _ in r.current], dtype=torch.long)
        results.append(loss(ScoredTokens(current, current, columns, owners, len(part))))
    return sum(value for value, _ in results), [statistics for _, statistics in results]


def by_the_formulas(config, batch):
    per_response, nll = [], []
    for response in batch:
        c, (p, g, f, advantage, positive) = response.current, response.columns.values()
        losses = []
        for t, a in enumerate(advantage):
            r = ((c - p).mean() if config.sequence_level_importance_ratios else c[t] - p[t]).exp()
            clipped = r.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
            loss = max(-a * r, -a * clipped)
            if config.ratio_clip_c and a < 0:
                loss = min(loss, -a * config.ratio_clip_c)
            loss = -a * c[t] if config.disable_ppo_ratio else -a * clipped.item() * c[t] if config.use_cispo else loss

            w = ((p - g).sum() if config.sequence_level_importance_ratios else p[t] - g[t]).exp().item()
            low, high = config.truncated_importance_sampling_ratio_min or 0, config.truncated_importance_sampling_ratio
            match config.truncated_importance_sampling_type:
                case "tis":
                    w = min(max(w, low), high)
                case "icepop":
                    w *= low <= w <= high
                case "seq-mask-tis":
                    w *= bool(low <= (p - g).mean().exp() <= high)
            loss = loss * w if config.use_importance_sampling_correction else loss

            d = (f[t] - c[t]).clamp(-config.kl_input_clamp_value, config.kl_input_clamp_value)
            k = {"k1": -d, "k2": d * d / 2, "k3": d.exp() - 1 - d}[config.reference_policy_kl_type]
            u = (c[t] - (g[t] if config.use_on_policy_kl_approximation else c[t].item())).exp()
            kl = k * (u.item() if abs(d) == config.kl_input_clamp_value else u)
            limit = config.kl_output_clamp_value
            losses.append(loss + config.reference_policy_kl_penalty * kl.clamp(-limit, limit))
            nll += [-c[t]] * int(positive[t])
        per_response.append(torch.stack(losses))
    mean = (
        torch.cat(per_response).mean() if config.token_level_loss else sum(map(torch.mean, per_response)) / len(batch)
    )
    return mean + config.positive_example_nll_weight * torch.stack(nll).mean()


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(map(str, settings.values())))
@pytest.mark.parametrize("splits", [(0, 6), (0, 1, 1, 4, 6)], ids=["whole", "micro-batches, one empty"])
def test_value_and_gradient(settings, splits):
    for seed in range(3):
        config, batch = LossConfig(**settings), responses(seed)
        ours, expected = run(config, batch, splits)[0], by_the_formulas(config, batch)
        assert ours.item() == pytest.approx(expected.item(), abs=1e-12)
        leaves = [response.current for response in batch]
        torch.testing.assert_close(torch.autograd.grad(ours, leaves), torch.autograd.grad(expected, leaves))


def softmax_loss(batch):
    """Each token's loss depends on all of its response."""
    weights = batch.logprobs.exp() / batch.response_sum(batch.logprobs.exp())
    return LossOutputs(weights * batch.sampler_logprobs, {"weight": weights, "weight_max": weights})


@pytest.mark.parametrize("settings", [*SETTINGS, {"custom": f"{__name__}.softmax_loss"}], ids=str)
@pytest.mark.parametrize("is_first", [False, True])
def test_splitting_trees_changes_no_loss_gradient_or_statistic(settings, is_first):
    batch = responses(0)
    leaves = [response.current for response in batch]
    current, owners = torch.cat(leaves), torch.tensor([index for index, own in enumerate(leaves) for _ in own])
    names = set(batch[0].columns) - ({"old"} if is_first else set())
    columns = {name: torch.cat([response.columns[name] for response in batch]) for name in names}
    loss = Objective(LossConfig(**settings), len(current), len(batch), 11)
    expected, statistics = loss(ScoredTokens(current, current, columns, owners, len(batch)))

    given = columns | ({"current": current.detach()} if loss.needs_whole_samples else {})
    ours, total = 0, PassResult()
    for own in torch.randperm(len(current), generator=torch.Generator().manual_seed(0)).chunk(3):
        part = current[own], current[own], {name: values[own] for name, values in given.items()}, owners[own]
        value, found = loss(ScoredTokens(*part, len(batch), split=SplitSamples(own, owners, given)))
        ours += value
        total.add(PassResult(statistics={name: float(number) for name, number in found.items()}))
    assert total.statistics == pytest.approx({name: float(number) for name, number in statistics.items()})
    torch.testing.assert_close(*(torch.autograd.grad(own, leaves, retain_graph=True) for own in (ours, expected)))


@pytest.mark.parametrize("splits", [(0, 2), (0, 1, 2), (0, 0, 2)])
@pytest.mark.parametrize(("token_level", "expected"), [(True, 1.0), (False, 2.0)])
def test_one_token_with_loss_4_and_three_with_loss_0(splits, token_level, expected):
    batch = [
        Response(
            torch.zeros(n), {"sampler": torch.zeros(n), "advantage": torch.full((n,), a), "positive": torch.zeros(n)}
        )
        for n, a in ((1, -4.0), (3, 0.0))
    ]
    assert run(LossConfig(reference_policy_kl_penalty=0, token_level_loss=token_level), batch, splits)[0] == expected


def test_statistics():
    batch = responses(0)
    _, (statistics,) = run(LossConfig(**BOUNDS, truncated_importance_sampling_type="tis"), batch, (0, 6))
    c = np.concatenate([response.current.detach() for response in batch])
    p, g, f = (np.concatenate([r.columns[name] for r in batch]) for name in ("old", "sampler", "reference"))
    r, w = np.exp(c - p), np.exp(p - g)
    expected = {
        "kl_penalty": np.mean(np.exp(f - c) - 1 - (f - c)),
        "approx_entropy": -np.mean(np.exp(c - g) * c),
        "sampling_importance_ratio": w.clip(0.9, 1.2).mean(),
        "is_oob_ratio": np.mean((w < 0.9) | (w > 1.2)),
        "probs_ratio": r.mean(),
        "probs_ratio_min": r.min(),
        "probs_ratio_clamped": r.clip(0.8, 1.2).mean(),
        "probs_ratio_clamped_max": 1.2,
    }
    assert {name: float(statistics[name]) for name in expected} == pytest.approx(expected)


def test_an_infinite_importance_weight_counts_as_zero():
    batch = responses(0)
    batch[1].columns["sampler"][0] = -torch.inf
    assert run(LossConfig(**CORRECTED), batch, (0, 6))[0].isfinite()
