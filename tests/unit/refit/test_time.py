"""The time model's estimate of a refit's traffic, against the plans that a run would make."""

import pytest

from benchmarks.simulated import planned_traffic
from nemo_rl.config import load_config
from nemo_rl.models.model import read_model
from nemo_rl.planning.engine_memory import engine_memory
from nemo_rl.planning.hardware import GPUS
from nemo_rl.planning.plan import make_plan
from nemo_rl.planning.timing.rates import Rates
from nemo_rl.planning.timing.refit import refit_seconds, refit_traffic

FLAGSHIP, SMALLER = "grpo-glm5.1-64n8g-megatron", "grpo-qwen3-30b-a3b-2n8g-megatron"


def apart(policy, engines):
    placement = f"policy.generation.colocated={{enabled:false,resources:{{num_nodes:{engines}}}}}"
    return [f"cluster.num_nodes={policy + engines}", placement]


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        (SMALLER, []),
        (SMALLER, apart(2, 4)),
        pytest.param(FLAGSHIP, [], marks=pytest.mark.slow),
        pytest.param(FLAGSHIP, apart(64, 16), marks=pytest.mark.nightly),
        pytest.param("grpo-glm5.2-64n8g-megatron-6K-colocated", [], marks=pytest.mark.nightly),
    ],
)
def test_the_estimate_is_near_the_plans_traffic(recipe, overrides):
    config = load_config(recipe, overrides)
    plan = make_plan(config, model=read_model(config.policy, use_published_sizes=True))
    engine, rates = engine_memory(config, plan.model, GPUS["H100"]), Rates(GPUS["H100"], 8, 2)
    real, estimate = planned_traffic(config, plan), refit_traffic(config, plan, engine)
    for name, tolerance in {"received": 0.01, "pieces": 0, "forwarded": 0.03, "rounds": 0.1}.items():
        assert getattr(estimate, name) == pytest.approx(getattr(real, name), rel=tolerance), name
    assert 0.6 < real.gathered / estimate.gathered < 1.4
    assert refit_seconds(config, plan, engine, rates) == pytest.approx(real.seconds(plan, rates), rel=0.25)
    assert real.seconds(plan, rates) < 3
