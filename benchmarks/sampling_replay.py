"""What kept sets do to the mismatch and to the head's cost, on one GPU.

    python benchmarks/sampling_replay.py mismatch policy.generation.top_p=0.9 [OVERRIDE ...]
    python benchmarks/sampling_replay.py head

`mismatch` has SmolLM2 write stories with vLLM in bfloat16. The trainer scores each step's tokens twice, over its own
kept sets and over the engine's. `head` times the forward and backward pass at GLM-5's width.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from glm5.measure import Comparison, backward_of, compare
from runs import profile, seconds_by_phase, train

from nemo_rl.policy.layers.head import kept_logprobs, label_logprobs
from nemo_rl.policy.layers.mesh import Axis
from nemo_rl.records.dump import dump_path, dumped_steps, read_dump
from nemo_rl.records.sampling import Sampling

HEROES = ["fox", "sailor", "robot", "baker", "queen", "doctor", "child", "dragon"]
PLACES = ["desert", "library", "storm", "market", "cave", "city", "garden", "train"]
TOKENS, HIDDEN, VOCABULARY = 8192, 6144, 154_880


def mismatch(overrides: list[str]) -> None:
    folder = Path(tempfile.mkdtemp(prefix="benchmark-"))
    prompts = [{"input": f"Write a story about a {hero} in a {place}."} for hero in HEROES for place in PLACES]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    steps = train(
        "grpo-smollm2-135m-1n1g-megatron",
        f"data.train={{dataset_name:ResponseDataset,data_path:'{folder}/rows.jsonl',split_validation_size:0}}",
        "env.sums.reward=nemo_rl.environments.toy.coin_flip",
        "grpo={max_num_steps:4,val_at_start:false,val_at_end:false,val_period:0}",
        f"grpo.rollout_dumps.write_dir={folder}",
        "policy.generation.max_new_tokens=200",
        "policy.megatron_cfg.optimizer.lr=1e-6",
        *overrides,
    )
    print("Seconds:", profile(seconds_by_phase(steps)))
    rows = [row for step in dumped_steps(folder) for row in read_dump(dump_path(folder, step))[1]]
    if sets := [row.trajectory.replay.kept_sets for row in rows if row.trajectory.replay.kept_sets]:
        sizes = np.concatenate([own.sizes for own in sets])
        print(f"{len(sizes)} sets, of {sizes[sizes > 0].mean():.1f} tokens. {(sizes == 0).mean():.2%} were too large.")
    print("| Kept sets | Mean error | 99th percentile | Largest | Mean signed error |")
    for name, column in {"The trainer's": "trainer_logprobs", "The engine's": "replayed_logprobs"}.items():
        if parts := [own - row.trajectory.logprobs for row in rows if (own := getattr(row, column)) is not None]:
            errors = np.concatenate(parts)
            figures = abs(errors).mean(), np.quantile(abs(errors), 0.99), abs(errors).max(), errors.mean()
            print(f"| {name} | {' | '.join(f'{figure:.4f}' for figure in figures)} |")


def head(top_k: int) -> None:
    hidden, weight = (torch.randn(rows, HIDDEN, device="cuda", dtype=torch.bfloat16) for rows in (TOKENS, VOCABULARY))
    weight *= 0.04
    kept = torch.cat([(part @ weight.T).topk(top_k).indices for part in hidden.split(512)])
    labels, sizes = kept[:, 1].contiguous(), torch.full([TOKENS], top_k, device="cuda")
    work = partial(backward_of, inputs=[hidden, weight], weights=[], upstream=torch.randn(TOKENS, device="cuda"))

    def results(function):  # without the weight's gradient, most of whose rows are 0
        whole = work(lambda *pair: function(*pair)[:, 0])
        return lambda backward: whole(backward)[:2]

    ours = results(lambda *pair: kept_logprobs(*pair, labels, kept.flatten(), sizes, 1.0, Axis(), None))
    own = results(lambda *pair: label_logprobs(*pair, labels, Sampling(top_k=top_k), Axis(), None))
    outcome = compare(Comparison("The head", TOKENS, ours, {"own": own}))
    print(f"top_k = {top_k}: {outcome.ours} over the engine's kept sets, and {outcome.peers['own']} over the trainer's")


if __name__ == "__main__":
    if sys.argv[1] == "head":
        for top_k in (50, 1024):
            head(top_k)
    else:
        mismatch(sys.argv[2:])
