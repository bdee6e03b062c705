"""What the policy's ranks and the engines are told when they start."""

from nemo_rl.checkpointing.peft import find_adapter
from nemo_rl.config import Config
from nemo_rl.data.stop_tokens import default_stop_tokens
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.generation.engine import EngineSpec, LoadSpec
from nemo_rl.models.eagle import fetch_draft
from nemo_rl.models.model import Model
from nemo_rl.models.stored import find_tensors
from nemo_rl.planning.engine_weights import engine_quantisation
from nemo_rl.planning.plan import Plan
from nemo_rl.policy.spec import PolicySpec


def policy_spec(config: Config, plan: Plan, resumes: bool = False, may_go_on: bool = True) -> PolicySpec:
    """Without `may_go_on`, an earlier run's adapter is always merged."""
    policy, model = config.policy, plan.model
    files = None if policy.random_init else find_tensors(policy.model_name, model, policy.mtp_layers_needed, may_go_on)
    restore_from = policy.megatron_cfg.peft.restore_from
    adapter_file = find_adapter(restore_from, model) if restore_from and model.lora and not resumes else None
    return PolicySpec(
        policy, model, plan.policy, files, config.loop.seed, config.keeps_reference, resumes, adapter_file
    )


def engine_spec(config: Config, plan: Plan, tokenizer: Tokenizer, requests_have_stop_strings: bool) -> EngineSpec:
    policy, generation, model = config.policy, config.policy.generation, plan.model
    return EngineSpec(
        config=generation,
        model=model,
        precision=policy.engine_precision,
        on_gpus=plan.on_gpus,
        batch_size=policy.generation_batch_size,
        stop_tokens=stop_tokens_of(config, model, tokenizer),
        tokenizer=tokenizer.hf,
        replay_kinds=policy.replay_kinds,
        max_kept_tokens=policy.sampling_replay.max_kept_tokens,
        loading=LoadSpec(model.lora, engine_quantisation(generation, model)),
        asynchrony=config.asynchrony,
        may_stop_at_strings=bool(generation.stop_strings) or requests_have_stop_strings,
        is_deterministic=policy.megatron_cfg.deterministic_mode,
        cluster=config.cluster,
        draft_folder=fetch_draft(generation.draft_model) if generation.draft_model else None,
    )


def stop_tokens_of(config: Config, model: Model, tokenizer: Tokenizer) -> tuple[int, ...]:
    if (chosen := config.policy.generation.stop_token_ids) is not None:
        return chosen
    return default_stop_tokens(model, tokenizer)
