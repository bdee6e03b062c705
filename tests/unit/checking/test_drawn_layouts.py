"""What `check` accepts, Megatron builds and steps. What it refuses for divisibility or a split really fails."""

import json
import random
import re

import pytest
from torch.multiprocessing import ProcessRaisedException

from nemo_rl.models.model import read_model
from nemo_rl.planning.plan import plan_problems
from tests.support.layouts import one_step
from tests.support.models import FAMILIES
from tests.support.ranks import on_ranks
from tests.support.recipes import megatron, tiny

pytestmark = pytest.mark.slow

RULES = {
    "ranks": "^TP .* does not divide the policy's",
    "expert ranks": "^EP .* does not divide the policy's",
    "heads": "attention heads",
    "key-value heads": "key-value heads",
    "vocabulary": "vocabulary",
    "MLP": "MLP units",
    "experts": r"\d experts",
    "an expert's units": "units of an expert",
    "split": "do not divide into",
    "index sharing": "sparse-attention index",
}
RANKS, ACCEPTED = (3, 4), 5
SIZES = {"tp": [1, 2, 3, 4], "pp": [1, 1, 2, 3, 4], "cp": [1, 1, 2, 3]}
OF_EXPERTS = {"ep": [1, 2, 3, 4], "etp": [1, 1, 2, 3]}


def draw(rng, file):
    """A model with awkward sizes, and any layout."""
    family = rng.choice(["qwen2", "llama", "glm5.2", "glm5.2", "glm4.7-flash"])
    layers, heads = rng.randint(3, 6), rng.choice([4, 6, 12])
    config = FAMILIES[family] | {"num_hidden_layers": layers, "num_attention_heads": heads, "head_dim": 8}
    config |= {"vocab_size": rng.choice([288, 288, 290]), "intermediate_size": rng.choice([48, 48, 50])}
    config |= {"num_key_value_heads": rng.choice([2, heads])}
    if "glm" in family:
        config |= {"n_routed_experts": rng.choice([4, 6, 12]), "moe_intermediate_size": rng.choice([16, 48])}
        config["indexer_types"] = ["full", *rng.choices(["full", "shared"], k=layers - 1)]
    file.write_text(json.dumps(config))
    sizes = {axis: rng.choice(choices) for axis, choices in (SIZES | OF_EXPERTS if "glm" in family else SIZES).items()}
    if sizes["pp"] > 1 and rng.random() < 0.5:
        sizes["first"] = rng.randint(1, layers - 1)
    return rng.choice(RANKS), [f"policy.model_name={file}", *megatron(**sizes)]


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """Accepted layouts by their ranks, and for each rule one that breaks it alone."""
    rng, folder, base = random.Random(0), tmp_path_factory.mktemp("drawn"), tiny()
    accepted, refused = {ranks: {} for ranks in RANKS}, {}
    for number in range(5000):
        ranks, overrides = draw(rng, folder / f"{number}.json")
        changes = dict(override.split("=") for override in overrides) | {"cluster.cpu_ranks": ranks}
        config = base.changed(changes)
        causes = [problem.cause for problem in plan_problems(config, read_model(config.policy))]
        broken = [rule for rule, pattern in RULES.items() if any(re.search(pattern, cause) for cause in causes)]
        if not causes and len(accepted[ranks]) < ACCEPTED:
            accepted[ranks][number] = (one_step, overrides)
        elif len(broken) == len(causes) == 1:
            refused.setdefault(broken[0], (ranks, overrides))
        if len(refused) == len(RULES) and all(len(own) == ACCEPTED for own in accepted.values()):
            return accepted, refused
    pytest.fail(f"no layout broke only {RULES.keys() - refused.keys()}")


@pytest.mark.parametrize("ranks", RANKS)
def test_an_accepted_layout_steps_and_holds_what_was_predicted(drawn, ranks):
    for number, results in on_ranks(ranks, drawn[0][ranks]).items():
        assert all(actual == predicted for actual, predicted in results), drawn[0][ranks][number]


@pytest.mark.parametrize("rule", RULES)
def test_a_refused_layout_fails(drawn, rule):
    ranks, overrides = drawn[1][rule]
    with pytest.raises(ProcessRaisedException) as caught:
        on_ranks(ranks, {rule: (one_step, overrides)})
    assert "RecipeError" not in str(caught.value)
