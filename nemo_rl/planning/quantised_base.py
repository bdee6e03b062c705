"""What a quantised base asks of the policy's layout."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.model import Model
from nemo_rl.models.saved import BASE_PRECISION
from nemo_rl.models.table import COLUMNS
from nemo_rl.planning.engine_weights import trainer_shard_problems
from nemo_rl.planning.policy import EXPERT_TENSOR, TENSOR


def base_layout_problems(policy: PolicyConfig, model: Model, has_engines: bool) -> Iterator[Problem]:
    """The engines' rule is the stricter one, so a key that breaks both gets only that."""
    found = {problem.key: problem for problem in trainer_shard_problems(policy, model)} if has_engines else {}
    for weight in (w for w in model.served_outline if w.split == COLUMNS and model.form_of(w) not in (None, "fp8")):
        key = TENSOR if weight.expert is None else EXPERT_TENSOR
        columns, rest = divmod(weight.shape[COLUMNS], getattr(policy.megatron_cfg, key.rpartition(".")[2]))
        if columns % 2 and not rest:
            cause = f"A rank would hold {columns} columns of {weight.module}, and two 4-bit values share a byte."
            found.setdefault(key, Problem(key, cause, "Lower it.", (BASE_PRECISION,)))
    yield from found.values()
