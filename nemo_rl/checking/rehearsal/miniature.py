"""A recipe shrunk to run in seconds, and an account of all that was replaced."""

from pathlib import Path

from nemo_rl.checking.rehearsal.changes import CONTEXT, LENGTH, LONGEST_PROMPT, Miniature
from nemo_rl.checking.rehearsal.critic import shrink_critic
from nemo_rl.checking.rehearsal.data import shrink_data
from nemo_rl.checking.rehearsal.model import kept_layers, write_config
from nemo_rl.checking.rehearsal.published import publish
from nemo_rl.checking.rehearsal.reward_models import shrink_reward_models
from nemo_rl.checking.rehearsal.rollouts import shrink_rollouts
from nemo_rl.checking.rehearsal.teachers import shrink_teachers
from nemo_rl.config import Config
from nemo_rl.config.paths import locate
from nemo_rl.config.schema.generation import LAYERS_IN_BF16
from nemo_rl.config.schema.megatron import SPARSE_KERNEL
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.templates import system_prompt_of
from nemo_rl.data.tokenizer import PASSTHROUGH, Tokenizer
from nemo_rl.models.lora import kind_of
from nemo_rl.models.targets import PEFT
from nemo_rl.planning.exact import EXACT, VOCABULARY_MULTIPLE
from nemo_rl.planning.plan import Plan

BATCH = 4  # the rows of an offline step
# Stored conversations may have reasoning, and a run refuses a template that leaves out any part of one.
_TEMPLATE_FOR_CONVERSATIONS = (
    "{% if tools %}tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def shrink(config: Config, plan: Plan, folder: Path, offline: bool, on_gpus: bool = False) -> Miniature:
    miniature = Miniature(config, on_gpus)
    vocabulary = _shrink_model(miniature, plan, folder / "model", offline)
    if (base := plan.model.quantisation) and base.is_published:
        publish(miniature, base, folder / "model")
    if plan.teachers:
        shrink_teachers(miniature, plan, folder, vocabulary, offline)
    shrink_reward_models(miniature, folder, offline)
    _fit_adapter_to_the_model(miniature, plan)
    _keep_few_layers_out_of_fp8(miniature, len(kept_layers(plan.model.architecture)))
    shrink_data(miniature, offline)
    _move_to_this_machine(miniature, folder)
    _fit_to_gpus(miniature, plan, folder) if on_gpus else _move_to_the_cpu(miniature)
    _shrink_offline_step(miniature) if config.offline else shrink_rollouts(miniature, plan, folder)
    if plan.critic:
        shrink_critic(miniature, plan.critic, folder / "critic", vocabulary)
    return miniature


def _shrink_model(miniature: Miniature, plan: Plan, folder: Path, offline: bool) -> int:
    """Returns the size of the miniature's vocabulary."""
    real, ends = miniature.real, list(plan.model.end_tokens)
    settings = real.policy.tokenizer
    vocabulary: int | None = plan.model.architecture.vocab_size
    if offline and settings.name != "bytes" and not locate(settings.name).is_dir():
        settings = _built_in_tokenizer(miniature)
    elif real.longest_prompt > LONGEST_PROMPT:
        what = f"{real.row_kind.capitalize()}: of up to {LONGEST_PROMPT} tokens."
        miniature.replace(what, {"data.max_input_seq_length": LONGEST_PROMPT})
    if settings.name == "bytes":
        vocabulary, ends = None, [0]
        miniature.changes["policy.generation.stop_token_ids"] = None
    loaded = Tokenizer(settings, vocabulary, needs_template=not real.offline)
    if loaded.is_passthrough:  # the saved copy would have that as an ordinary template
        miniature.changes["policy.tokenizer.chat_template"] = PASSTHROUGH
    tokenizer = loaded.hf
    # Random weights sample every id, so the vocabulary has no padding; tensor ranks need it even.
    multiple = VOCABULARY_MULTIPLE if real.policy.generation.exact else 2
    tokenizer.add_tokens([f"<|rehearsal{'|' * number}|>" for number in range(-len(tokenizer) % multiple)])
    tokenizer.save_pretrained(folder / "tokenizer")  # beside a config.json, it would load as that family's
    miniature.replace(
        f"The model: {write_config(miniature, plan.model, len(tokenizer), ends, folder)}.",
        {"policy.model_name": str(folder), "policy.hf_config_overrides": {}, "policy.random_init": True},
    )
    miniature.changes["policy.tokenizer.name"] = str(folder / "tokenizer")
    return len(tokenizer)


def _built_in_tokenizer(miniature: Miniature) -> TokenizerConfig:
    real = miniature.real
    settings = real.policy.tokenizer.model_copy(update={"name": "bytes"})
    if settings.chat_template in (None, "", "default"):
        template = _TEMPLATE_FOR_CONVERSATIONS if real.offline else None
        settings = settings.model_copy(update={"chat_template": template, "chat_template_kwargs": None})
        miniature.changes["policy.tokenizer.chat_template_kwargs"] = None
        miniature.replaced.append("The tokenizer: a built-in one with a plain chat template.")
    else:
        miniature.replaced.append("The tokenizer: a built-in one with the recipe's chat template.")
    what = f"{real.row_kind.capitalize()}: of up to {LONGEST_PROMPT} bytes, as that has a token for each."
    miniature.replace(what, {LENGTH: CONTEXT, "data.max_input_seq_length": LONGEST_PROMPT})
    return settings


def _fit_adapter_to_the_model(miniature: Miniature, plan: Plan) -> None:
    """LoRA targets may name layers that the miniature lacks."""
    if lora := plan.model.lora:
        merged = {weight.module for weight in plan.model.served_outline if lora.adapts(weight) and lora.merges(weight)}
        lists = {"target_modules": lora.targets, "merged_modules": merged, "exclude_modules": set[str]()}
        miniature.changes |= {f"{PEFT}.{key}": sorted(set(map(kind_of, names))) for key, names in lists.items()}
        miniature.replace("The adapter to start from: a new one.", {f"{PEFT}.restore_from": None})


def _keep_few_layers_out_of_fp8(miniature: Miniature, layers: int) -> None:
    """The recipe's layers in bfloat16 could be all that the miniature has."""
    real, vllm = miniature.real, "policy.generation.vllm_cfg"
    ends = [[f"{vllm}.{name}" for name in LAYERS_IN_BF16]]
    if real.policy.megatron_cfg.first_last_layers_bf16:
        ends.append([f"policy.megatron_cfg.num_layers_at_{end}_in_bf16" for end in ("start", "end")])
    kept = {first: min(1, real.at(first)) for first, _ in ends}
    kept |= {last: min(int(layers > 2), real.at(last)) for _, last in ends}
    kept_out = kept | {f"{vllm}.quantization_ignored_layer_kws": None}
    miniature.replace("Kept out of FP8: at most a layer at each end.", kept_out)


def _shrink_offline_step(miniature: Miniature) -> None:
    keys = ("policy.train_global_batch_size", f"{miniature.real.algorithm}.val_global_batch_size")
    sizes = dict.fromkeys(keys, BATCH) | {f"{miniature.real.algorithm}.val_batches": 1}
    miniature.replace(f"A step, and a validation: {BATCH} {miniature.real.row_kind}.", sizes)


def _fit_to_gpus(miniature: Miniature, plan: Plan, folder: Path) -> None:
    real, changes, indexer = miniature.real, miniature.changes, plan.model.architecture.indexer
    length = changes.get(LENGTH, real.policy.max_total_sequence_length)
    if indexer and real.policy.max_total_sequence_length > indexer.top_k:
        tokenizer = Tokenizer(real.changed(changes).policy.tokenizer, None, needs_template=False).hf
        length = min(length + indexer.top_k, plan.model.architecture.context)
        filler = tokenizer.decode(tokenizer.encode(" ".join(map(str, range(indexer.top_k))))[: indexer.top_k])
        for number, (_, source) in enumerate(real.data.sources("train")):
            (file := folder / f"system_{number}.txt").write_text(f"{filler}\n{system_prompt_of(source) or ''}")
            changes["data.train"][number] |= {"system_prompt_file": str(file), "system_prompt": None}
        changes["data.max_input_seq_length"] = length
        miniature.replaced.append("Training prompts: after a system message of numbers, so that attention is sparse.")
    changes[LENGTH] = length


def _move_to_the_cpu(miniature: Miniature) -> None:
    miniature.replace("Precision: float32.", {"policy.precision": "float32"})
    miniature.replace("Megatron's kernel for sparse attention: plain torch.", {SPARSE_KERNEL: "triton"})
    miniature.replace("Exact mode, which needs a GPU: off.", {EXACT: False})
    miniature.changes |= {"cluster.gpus_per_node": 0, "cluster.ranks_per_gpu": 1}


def _move_to_this_machine(miniature: Miniature, folder: Path) -> None:
    real = miniature.real
    miniature.replace("DeepEP: all-to-all.", {"policy.megatron_cfg.moe_enable_deepep": False})
    if real.cluster.in_process:
        miniature.replaced.append("Ray and every parallel axis: one process.")
    miniature.replace("W&B: off.", {"logger.wandb_enabled": False})
    miniature.changes |= {
        "grpo.max_num_epochs": 1000,
        "grpo.val_period": int(bool(real.loop.val_period)),
        "grpo.val_start_at": -1,
        "cluster.num_nodes": 1,
        "cluster.segment_size": None,
        "cluster.max_policy_restarts": 0,
        "logger.log_dir": str(folder / "logs"),
        "checkpointing.enabled": True,
        "checkpointing.checkpoint_dir": str(folder / "checkpoints"),
        "checkpointing.checkpoint_must_save_by": None,
    }
