"""What indexer replay, and an adapter on the indexer, ask of the model and of other settings."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem
from nemo_rl.config.schema.megatron import INDEXER_LOSS, MegatronConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.model import Model
from nemo_rl.models.targets import PEFT, adapts_indexer

INDEXER_REPLAY, _KWARGS = "policy.indexer_replay.enabled", "policy.generation.vllm_kwargs"
_USUAL_COEFFICIENT = 0.01


def indexer_replay_problems(policy: PolicyConfig, model: Model | None) -> Iterator[Problem]:
    """vLLM returns the selections with its routed experts, so planning/features.py applies their limits too."""
    off, kwargs = ({INDEXER_REPLAY: False},), policy.generation.engine_kwargs
    if model and not model.architecture.indexer:
        yield Problem(INDEXER_REPLAY, "The model has no sparse attention.", "Turn it off.", fixes=off)
    elif model and _pools_keys(model):
        cause = "Refused: replaying an indexer that selects pools of keys is not implemented."
        yield Problem(INDEXER_REPLAY, cause, "Turn it off.", fixes=off)
    elif model and policy.generation.engine.shards and not model.architecture.route_shape:
        cause = "Refused: vLLM returns the selections with the routed experts, and the model has no experts."
        yield Problem(INDEXER_REPLAY, cause, "Turn it off.", fixes=off)
    attention = kwargs.get("attention_config")
    obstacles = {
        "worker_cls": "worker_cls" in kwargs,
        "enable_dbo": kwargs.get("enable_dbo"),
        "ubatch_size": kwargs.get("ubatch_size") not in (None, 0, 1),
        "attention_config.sparse_mla_shard_q": isinstance(attention, dict) and attention.get("sparse_mla_shard_q"),
    }
    for key in (f"{_KWARGS}.{name}" for name, is_set in obstacles.items() if is_set):
        cause = "Refused: with this setting the indexer's selections cannot be captured in vLLM."
        yield Problem(key, cause, f"Remove it, or turn off {INDEXER_REPLAY}.", (INDEXER_REPLAY,), ({key: ...},))


def _pools_keys(model: Model) -> bool:
    return bool((indexer := model.architecture.indexer) and indexer.pool > 1)


def indexer_loss_problems(config: MegatronConfig, model: Model | None) -> Iterator[Problem]:
    if not model:
        return
    targets = f"{PEFT}.target_modules"
    if adapts_indexer(model.lora) and _pools_keys(model):
        cause = "Refused: the loss of an indexer that selects pools of keys is not implemented."
        yield Problem(targets, cause, "Leave the indexer out.")
    elif adapts_indexer(model.lora) and not config.indexer_loss_coeff:
        cause = "The adapter on the indexer would never train: selecting keys has no gradient, and its own loss is off."
        remedy = f"Set {INDEXER_LOSS} to {_USUAL_COEFFICIENT}, say, or leave the indexer out of {targets}."
        yield Problem(INDEXER_LOSS, cause, remedy, (targets,), ({INDEXER_LOSS: _USUAL_COEFFICIENT},))
    elif config.indexer_loss_coeff and not adapts_indexer(model.lora):
        cause = "Refused: the indexer's loss trains only a LoRA adapter on the indexer, and the recipe has none."
        other_way = (
            f", or add 'indexer.*' to {targets}" if model.architecture.indexer and not _pools_keys(model) else ""
        )
        remedy = f"Set {INDEXER_LOSS} to 0{other_way}."
        yield Problem(INDEXER_LOSS, cause, remedy, (targets,), ({INDEXER_LOSS: 0},))
