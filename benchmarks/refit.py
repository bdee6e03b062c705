"""A colocated refit of 10 GB on one GPU, against a plain copy of as many bytes on the card.

    python benchmarks/refit.py [--embedded] [--cpu]

The policy and vLLM, or the embedded engine, are Ray workers, and the refit is a run's own, so a time counts only after
every check has passed. The model is the mini GLM-5.2 with 30 experts. Times are medians. The last column has the
driver's waits for the policy and the engine, which overlap. `--cpu` tries the script with 4 layers of SmolLM2.
"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median

import torch

from nemo_rl.config import load_config
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import restrict_connections

restrict_connections(ClusterConfig())
from nemo_rl.distributed.workers import RemoteWorker  # noqa: E402
from nemo_rl.planning.plan import make_plan  # noqa: E402
from nemo_rl.refit.transports import synchronize  # noqa: E402
from nemo_rl.rollout.inputs import read_inputs  # noqa: E402
from nemo_rl.runtime.guard import Guard  # noqa: E402
from nemo_rl.runtime.refit import Refit  # noqa: E402
from nemo_rl.runtime.specs import policy_spec  # noqa: E402
from nemo_rl.runtime.start import Runtime, run  # noqa: E402
from nemo_rl.tracking.timer import Timer  # noqa: E402

ON_CPU = "--cpu" in sys.argv
TEN_GB = [
    "+policy.hf_config_overrides.n_routed_experts=30",
    "policy.megatron_cfg.optimizer={optimizer:sgd,sgd_momentum:0}",  # so that it fits 80 GB
    "data.train={dataset_name:Sums,num_shots:0}",
    "policy.generation.colocated={offload_policy:false,offload_engine:everything}",
]
SMALL = ["+policy.hf_config_overrides.num_hidden_layers=4", "policy.random_init=true"]
VLLM = [
    "policy.generation={backend:vllm,vllm_cfg:{enforce_eager:true}}",
    f"+policy.generation.vllm_kwargs.kv_cache_memory_bytes={2**27 if ON_CPU else 2**31}",
    *["+policy.generation.vllm_cfg.env_vars.TORCHDYNAMO_DISABLE='1'"] * ON_CPU,
]
RECIPE = "grpo-smollm2-135m-1n0g-megatron" if ON_CPU else "grpo-glm5.2-mini-1n1g-megatron"
CONFIG = load_config(RECIPE, [*(SMALL if ON_CPU else TEN_GB), *VLLM * ("--embedded" not in sys.argv)])
BUCKETS_MB, REPEATS = ((128,), 3) if ON_CPU else ((512, 2048), 9)
WAITS: Counter[str] = Counter()


def plain_copy(size: int) -> float:
    device = torch.device("cpu" if ON_CPU else "cuda")
    source, seconds = torch.randint(256, (size,), dtype=torch.uint8, device=device), []
    target = torch.empty_like(source)
    for _ in range(REPEATS):
        synchronize(device)
        start = time.perf_counter()
        target.copy_(source)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    assert torch.equal(source[-4096:], target[-4096:])
    return median(seconds)


def time_calls(worker: RemoteWorker) -> None:
    async def timed(method, *arguments: object) -> object:
        start, result = time.perf_counter(), await call(method, *arguments)
        WAITS[method.__name__] += time.perf_counter() - start
        return result

    call, worker.call = worker.call, timed


async def measure(runtime: Runtime) -> tuple[int, dict[str, list[Counter[str]]]]:
    plan, rows = runtime.plan, {}
    with ExitStack() as closing:
        inputs, spec = read_inputs(CONFIG, plan.model, closing), policy_spec(CONFIG, plan)
        workers = await runtime.start(
            await runtime.reserve_devices(spec, [], []), spec, inputs.engine_spec(CONFIG, plan)
        )
        for worker in (*workers.policy.workers, *workers.engines.workers):
            time_calls(worker)
        for megabytes, sleeps in product(BUCKETS_MB, (False, True)):
            config = CONFIG.changed({"policy.generation.refit_bucket_mb": megabytes})
            workers.policy.spec = replace(spec, config=config.policy)
            timer, row = Timer(), rows.setdefault(f"{megabytes} MB | {'Asleep' if sleeps else 'Awake'}", [])
            refit = Refit.of(config, workers, Guard.of(config.policy, plan.model.architecture), timer)
            refit.probe = inputs.first_tokens(await refit.probe_length(config.policy.max_total_sequence_length))
            for version in range(REPEATS + 1):
                if sleeps:
                    await workers.give_to_policy()
                WAITS.clear()
                start = time.perf_counter()
                size = int((await refit(version))["refit_bytes"])
                row.append(WAITS + Counter(timer.take(), whole=time.perf_counter() - start))
    return size, rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        size, rows = run(CONFIG, make_plan(CONFIG), Path(folder), measure)
    copy = plain_copy(size)
    print(f"A plain copy of {size / 1e9:.2f} GB takes {copy * 1000:.2f} ms.")
    print("| Buckets | The engine was | Transfer and checksums | The step waits | With the probe | Calls, in ms |")
    for name, repeats in rows.items():
        typical = {key: median(own[key] for own in repeats[1:]) for key in repeats[-1]}
        phases = [typical.pop(f"prepare_for_generation/{own}") for own in ("transfer_and_update_weights", "total")]
        cells = [f"{own * 1000:.1f} ms, {own / copy:.1f}x" for own in (*phases, typical["whole"])]
        calls = ", ".join(f"{key} {typical[key] * 1000:.1f}" for key in ("send_refit", "take_refit"))
        print(f"| {name} | {' | '.join(cells)} | {calls} |")
