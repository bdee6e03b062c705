"""The driver's own processor time in a step, at several sizes of step.

    python benchmarks/driver.py [TRAJECTORIES ...]

The rollouts, rewards, advantages, packing, update and report are the product's, over real Ray. Stand-ins for engines
and policy ranks answer at once, with data of the real size: prompts of 512 tokens, and responses of 3,584. The first
step is not timed, since it starts the reward workers and pages memory in.
"""

import asyncio
import gc
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from nemo_rl.config import load_config
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.distributed.network import restrict_connections

restrict_connections(ClusterConfig())
from nemo_rl.algorithms.advantages import to_samples  # noqa: E402
from nemo_rl.algorithms.metrics import StepMetrics  # noqa: E402
from nemo_rl.algorithms.update import Updater  # noqa: E402
from nemo_rl.data.prompts import Prompt  # noqa: E402
from nemo_rl.distributed.placement import reserve  # noqa: E402
from nemo_rl.distributed.ray_cluster import ray_cluster  # noqa: E402
from nemo_rl.distributed.supervisor import Supervisor  # noqa: E402
from nemo_rl.generation.client import EngineClient  # noqa: E402
from nemo_rl.generation.engine import Engine  # noqa: E402
from nemo_rl.generation.group import Engines  # noqa: E402
from nemo_rl.planning.plan import make_plan  # noqa: E402
from nemo_rl.policy.group import Policy  # noqa: E402
from nemo_rl.policy.spec import PassResult, Update  # noqa: E402
from nemo_rl.records.sampling import Completion  # noqa: E402
from nemo_rl.rollout.batches import RolloutBatch  # noqa: E402
from nemo_rl.rollout.inputs import read_inputs  # noqa: E402
from nemo_rl.rollout.rollouts import Rollouts  # noqa: E402
from nemo_rl.runtime.guard import Guard  # noqa: E402
from nemo_rl.runtime.recovery import Restarts  # noqa: E402
from nemo_rl.runtime.specs import policy_spec  # noqa: E402
from nemo_rl.runtime.worker_groups import WorkerGroups  # noqa: E402
from nemo_rl.tracking.tracker import Tracker  # noqa: E402

PROMPT, RESPONSE, GROUP, RANKS = 512, 3584, 16, 8
TIMED_STEPS = 5
PHASES = ("rollouts and rewards", "advantages", "update", "report")


class StandIn(Engine):
    async def generate(self, request):
        tokens = np.random.default_rng(request.seed).integers(8, size=RESPONSE, dtype=np.int32)
        text = str(request.seed) + " word" * 2900
        return Completion(tokens, np.zeros(RESPONSE, np.float32), "stop", np.zeros(RESPONSE, np.int32), text=text)

    async def wake(self):
        pass

    def forward_backward(self, share, sampling, loss, is_last):
        return PassResult(statistics={"loss": 0, "logprob_error": 0, "samples": len(share.samples)})

    def step(self, step):
        return Update(1, 0, 0)


StandIn.__abstractmethods__ = frozenset()


async def measure(trajectories: int, folder: Path, supervisor: Supervisor, closing: ExitStack) -> np.ndarray:
    """Seconds, as [steps, phases]."""
    overrides = [
        f"grpo={{num_prompts_per_step:{trajectories // GROUP},num_generations_per_prompt:{GROUP}}}",
        "policy={max_total_sequence_length:4096,sequence_packing:{train_mb_tokens:16384}}",
        "env.letters={reward:nemo_rl.environments.toy.coin_flip,num_workers:2}",
        f"logger={{log_dir:'{folder}',monitor_gpus:false}}",
        f"cluster.cpu_ranks={RANKS}",
    ]
    config = load_config("grpo-glm5.2-tiny-1n0g-megatron", overrides)
    inputs = read_inputs(config, (plan := make_plan(config)).model, closing)
    workers = [supervisor.spawn(f"stand-in {n}", await reserve(config.cluster, 1), 2, {}) for n in range(2)]
    await asyncio.gather(*(worker.build(f"{Path(__file__).stem}:StandIn") for worker in workers))
    policy, engines = (
        Policy(workers * (RANKS // 2), policy_spec(config, plan), None, "CPU"),
        Engines([SimpleNamespace(clients=list(map(EngineClient, workers)))]),
    )
    await engines.wake()
    report = StepMetrics(Tracker(config.logger, {}, 1), config, plan, 0, Restarts())
    updater = Updater(
        config, WorkerGroups(policy, engines), Guard.of(config.policy, plan.model.architecture), report.timer
    )
    rng = np.random.default_rng(0)
    tokens = rng.integers(8, size=(trajectories // GROUP, PROMPT), dtype=np.int32)
    prompts = [Prompt(inputs.examples[0], own, serial) for serial, own in enumerate(tokens)]
    report.start(0, None)

    seconds = []
    for step in range(1, TIMED_STEPS + 2):
        groups = samples = None
        clock = [time.process_time()]
        groups = await Rollouts.of(config, inputs, engines, report.timer).collect(prompts)
        clock.append(time.process_time())
        samples = to_samples(groups, config.grpo)
        clock.append(time.process_time())
        update = await updater.train(step, samples, 0, Path)
        clock.append(time.process_time())
        batch = RolloutBatch(groups, groups, 1, 0, 0)
        report.before_refit(metrics := report.of_rollouts(step, batch, samples) | update)
        report.end_step(step, batch, samples, metrics, None).log()
        clock.append(time.process_time())
        assert update["samples"] == sum(own.advantage != 0 for own in samples) > 0.99 * trajectories
        seconds.append(np.diff(clock))
    return np.array(seconds[1:])


if __name__ == "__main__":
    gc.set_threshold(200_000)  # these two as the command line does
    gc.freeze()
    for size in map(int, sys.argv[1:] or (8192, 81_920)):
        with tempfile.TemporaryDirectory() as name, ExitStack() as stack, ray_cluster(ClusterConfig(gpus_per_node=0)):
            supervisor = Supervisor(Path(name), ClusterConfig())
            seconds = supervisor.run(partial(measure, size, Path(name), supervisor, stack))
        phases = ", ".join(f"{phase} {own:.2f} s" for phase, own in zip(PHASES, seconds.mean(0), strict=True))
        steps = seconds.sum(1)
        print(f"{size:,} trajectories: {phases}; {steps.mean():.2f} s a step ({steps.min():.2f} to {steps.max():.2f})")
