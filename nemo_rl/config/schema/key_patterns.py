"""NeMo-RL's keys that have no field in the schema, by pattern. `*` matches any text, and `{a,b}` either name."""

import re
from dataclasses import dataclass
from functools import cached_property

from nemo_rl.config.schema.section import Inert, Refused


@dataclass(frozen=True)
class Keys:
    """Keys of one section with one verdict. A refused key is inert while it is null, false, 0, empty or disabled."""

    verdict: Inert | Refused
    section: str
    names: str

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        text = f"{self.section}.{{{','.join(self.names.split())}}}".lstrip(".")
        return re.compile(text.translate(str.maketrans({".": r"\.", "*": "[^.]*", "{": "(", "}": ")", ",": "|"})))


_MEGATRON = "{policy,value}.{megatron_cfg,megatron_cfg.model_overrides}"
_PART = "{policy,value}.megatron_cfg."
_ONLINE = "{grpo,ppo}"
_VLLM = "policy.generation.vllm_cfg"
_DATA_SET = "data.{default,train,validation,train.*,validation.*}"
_ORDER = Inert("it only reorders or lays out work")
_NO_GROUPS = Refused("PPO's baseline is its critic, and not a group; see `adv_estimator.normalize_advantages`")
_KERNELS = Inert("the layers have their own kernels")

# The first pattern that matches decides.
KEY_PATTERNS = (
    Keys(Refused("it is not implemented"), "", "effort_levels"),
    Keys(Refused("distillation is set up in `on_policy_distillation` and `grpo`"), "", "distillation teacher*"),
    Keys(Inert("it only changes what is logged, or where advantages are computed"), _ONLINE, "debug_* *_on_gpu"),
    Keys(Inert("the models are text-only"), _ONLINE, "*multimodal*"),
    Keys(Inert("other estimators use it"), "grpo.adv_estimator", "minus_baseline reward_weights gae_* *lambda* gamma"),
    Keys(_NO_GROUPS, "{ppo,ppo.adv_estimator}", "normalize_rewards use_leave_one_out_baseline minus_baseline"),
    Keys(Refused("PPO's advantages come from its critic"), "ppo.adv_estimator", "custom options"),
    Keys(Refused("PPO calls this section `async_ppo`"), "ppo", "async_grpo"),
    Keys(Refused("there is one series of checkpoints; see `save_period`"), "checkpointing", "ft_*"),
    Keys(Inert("it configures DTensor's checkpoints"), "checkpointing", "model_cache_dir model_repo_id is_* peft_*"),
    Keys(Refused("ModelOpt's quantisation is not implemented"), "{policy,policy.generation}", "quant_cfg real_quant"),
    Keys(Inert("ModelOpt is not used"), "{policy,policy.generation}", "quant_* real_quant_* *modelopt*"),
    Keys(Inert("see `policy.generation.refit_bucket_mb`"), "policy", "refit_buffer_*"),
    Keys(Refused("see `policy.megatron_cfg.activation_checkpointing`"), "policy", "activation_checkpointing_enabled"),
    Keys(Refused("only text policies are trained"), "policy", "is_vlm"),
    Keys(Refused("weights load from Hugging Face files only"), "policy", "pretrained_checkpoint"),
    Keys(Inert("it configures another engine"), "policy.generation", "sglang_* trtllm_* dynamo_* mcore_*"),
    Keys(Refused("this way to sample is not implemented"), "policy.generation", "bad_words ignore_eos min_p"),
    Keys(Refused("this way to sample is not implemented"), "policy.generation", "presence_penalty frequency_penalty"),
    Keys(Refused("this way to sample is not implemented", neutral=(1,)), "policy.generation", "repetition_penalty"),
    Keys(Refused("FP8 rollouts in other formats are not implemented"), _VLLM, "is_mx quantization_* pow2_* fp8_*"),
    Keys(Refused("the engines serve no HTTP"), _VLLM, "expose_http_server"),
    Keys(Inert("the engines serve no HTTP"), _VLLM, "http_* *_parser *_parser_plugin"),
    Keys(Inert("`expert_parallel_size` decides"), _VLLM, "enable_expert_parallel"),
    Keys(Inert("the engine gets tokens, and its weights from a refit"), _VLLM, "skip_tokenizer_init load_format"),
    Keys(Refused("trainer and engine share `policy.hf_config_overrides`"), _VLLM, "hf_overrides"),
    Keys(Inert("it tunes a dispatcher, and all give the same sums"), _MEGATRON, "moe_*epep_* *hybridep* moe_flex_*"),
    Keys(Inert("`policy.megatron_cfg.sparse_attention_kernel` chooses the kernel"), _MEGATRON, "dsa_kernel_backend"),
    Keys(Inert("CUDA graphs are not used"), _MEGATRON, "*cuda_graph*"),
    Keys(_KERNELS, _MEGATRON, "*_fusion *_fusion_* *fused* *_backend *_impl persist_layer_norm use_te_*"),
    Keys(
        Inert("expert dispatch always overlaps computation; see `moe_dispatch_chunks`"),
        _MEGATRON,
        "moe_shared_expert_overlap overlap_moe_expert_parallel_comm",
    ),
    Keys(
        _ORDER,
        _MEGATRON,
        "*overlap* delay_wgrad_compute deallocate_* clear_memory_* recompute_method recompute_num_layers manual_gc*",
    ),
    Keys(Inert("the model's config names its family"), _MEGATRON, "converter_type"),
    Keys(Inert("the run counts its own steps"), _MEGATRON, "train_iters"),
    Keys(Inert("the models are text-only"), f"{{{_MEGATRON},{_PART}freeze_config}}", "freeze_{vision,audio,sound}_*"),
    Keys(Refused("the router has no auxiliary loss"), _MEGATRON, "moe_aux_loss_coeff moe_z_loss_coeff"),
    Keys(Refused("no token is dropped or rerouted"), _MEGATRON, "*capacity* moe_router_force_* moe_input_jitter_eps"),
    Keys(Refused("dropout is not implemented"), _MEGATRON, "*_dropout"),
    Keys(
        Refused("`megatron_cfg.pipeline_model_parallel_layout` sizes and interleaves the stages"),
        _MEGATRON,
        "*virtual_pipeline* pipeline_model_parallel_layout account_for_*",
    ),
    Keys(Refused("it belongs under `model_overrides`"), "{policy,value}.megatron_cfg", "dsa_indexer_loss_coeff"),
    Keys(Inert("it belongs under `model_overrides`"), "{policy,value}.megatron_cfg", "dsa_indexer_use_sparse_loss"),
    Keys(Inert("rotating queries and keys alike changes no score"), _MEGATRON, "dsa_indexer_rotate_activation"),
    Keys(_ORDER, f"{_PART}distributed_data_parallel_config", "average_in_collective *bucket* overlap_* *nccl* fp8_*"),
    Keys(_ORDER, f"{_PART}optimizer", "pin_cpu_* store_param_remainders *_for_cpu_offload overlap_*"),
    Keys(Inert("it belongs to another optimizer"), f"{_PART}optimizer", "lion_* soap_*"),
    Keys(Inert("it belongs to the WSD schedule"), f"{_PART}scheduler", "*wsd_*"),
    Keys(Inert("a resumed run follows the recipe's schedule"), f"{_PART}scheduler", "override_opt_param_scheduler"),
    Keys(Refused("warm-up is counted in steps; see `lr_warmup_iters`"), f"{_PART}scheduler", "lr_warmup_fraction"),
    Keys(Inert("each rank writes its own shard"), f"{_PART}checkpoint", "ckpt_* fully_parallel_* async_*_* *_strategy"),
    Keys(
        Refused("the flat layout of `data` is not read; a data set goes under `data.train`"),
        "data",
        "dataset_name *prompt_file *data_path *_key *_split",
    ),
    Keys(Inert("a row's system message is always used"), "data", "add_system_prompt"),
    Keys(Refused("the data sets of `data.train` are shuffled together"), "data", "*_dataloader"),
    Keys(Inert("Hugging Face's cache holds downloads"), _DATA_SET, "download_dir"),
    Keys(
        Refused("rows are not repeated; see `grpo.val_num_generations_per_prompt`", neutral=(1,)), _DATA_SET, "repeat"
    ),
    Keys(Refused("NeMo Gym is not supported"), "env", "*nemo_gym*"),
    Keys(Inert("it only labels the run"), "logger.wandb", "tags group notes job_type"),
    Keys(Inert("free ports are chosen by the system"), f"{{cluster,policy.generation,{_VLLM}}}", "*port_range_*"),
)

# Why a value outside a key's fixed list is refused, unless it is a misspelling. The keys go by their last name.
OTHER_VALUES = {
    "precision": "other precisions are not implemented",
    "name": "no other is implemented",
    "backend": "other engines are not implemented",
    "dataset_name": "other data sets are not built in; ResponseDataset reads any file or Hub data set",
    "math_verify_impl": "other graders are not built in; `reward` names your own",
    "mtp_num_layers": "training several MTP layers is not implemented",
    "moe_router_dtype": "routing in a lower precision is not implemented",
    "optimizer": "other optimizers are not implemented",
    "lr_decay_style": "other schedules are not implemented",
}
REAL_VALUES = re.compile(r"float16|mxfp8|gdpo|AIME\d+|OpenMathInstruct-1")  # not misspellings, though near


def verdict_by_pattern(key: str) -> Inert | Refused | None:
    return next((keys.verdict for keys in KEY_PATTERNS if keys.pattern.fullmatch(key)), None)
