"""A recipe shrunk to run in seconds, and an account of all that was replaced."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nemo_rl.checking.rehearsal.gpus import engine_keys
from nemo_rl.checking.rehearsal.model import kept_layers, tiny_config
from nemo_rl.config import Config
from nemo_rl.config.metrics import named_ks
from nemo_rl.config.paths import files_at, locate
from nemo_rl.config.schema.distillation import DISTILLATION, TEACHERS
from nemo_rl.config.schema.engines import EMBEDDED
from nemo_rl.config.schema.generation import LAYERS_IN_BF16
from nemo_rl.config.schema.megatron import SPARSE_KERNEL
from nemo_rl.data.sources import format_of
from nemo_rl.data.templates import PromptTemplate, system_prompt_of
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.models.architecture import Yarn
from nemo_rl.models.lora import kind_of
from nemo_rl.models.model import Model
from nemo_rl.models.targets import PEFT
from nemo_rl.planning.hardware import GPUS, gpu_here
from nemo_rl.planning.offload import plan_memory
from nemo_rl.planning.plan import Plan

PROMPTS, GROUP, NEW_TOKENS, ROWS, LONGEST_PROMPT, NOISE = 4, 4, 8, 256, 8192, 0.1
_CONTEXT = LONGEST_PROMPT + NEW_TOKENS
_MEGATRON, _GENERATION = "policy.megatron_cfg", "policy.generation"
_LENGTH = "policy.max_total_sequence_length"
_VLLM_SIZES = ("kv_cache_memory_bytes", "num_gpu_blocks_override", "max_num_batched_tokens")


@dataclass
class Miniature:
    real: Config
    on_gpus: bool
    changes: dict[str, Any] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)

    def replace(self, what: str, changes: dict[str, Any]) -> None:
        """Applies the changes. The report lists `what` only if they differ from the recipe."""
        if self.real.changed(changes) != self.real:
            self.replaced.append(what)
        self.changes |= changes


def shrink(config: Config, plan: Plan, folder: Path, offline: bool, on_gpus: bool = False) -> Miniature:
    miniature = Miniature(config, on_gpus)
    vocabulary = _shrink_model(miniature, plan, folder / "model", offline)
    if plan.teachers:
        _shrink_teachers(miniature, plan, folder, vocabulary, offline)
    _fit_names_to_the_model(miniature, plan)
    _shrink_data(miniature, offline)
    _shrink_step(miniature)
    _ensure_a_gradient(miniature)
    _move_to_this_machine(miniature, plan, folder)
    _fit_to_gpus(miniature, plan, folder) if on_gpus else _move_to_the_cpu(miniature)
    return miniature


def _shrink_model(miniature: Miniature, plan: Plan, folder: Path, offline: bool) -> int:
    """Returns the size of the miniature's vocabulary."""
    settings, ends = miniature.real.policy.tokenizer, list(plan.model.end_tokens)
    vocabulary: int | None = plan.model.architecture.vocab_size
    if offline and settings.name != "bytes" and not locate(settings.name).is_dir():
        kwargs = settings.chat_template_kwargs if settings.chat_template else None
        settings = settings.model_copy(update={"name": "bytes", "chat_template_kwargs": kwargs})
        template = "with the recipe's chat template" if settings.chat_template else "with a plain chat template"
        miniature.replaced.append(f"The tokenizer: a built-in one {template}.")
        miniature.changes |= {"policy.tokenizer.chat_template_kwargs": kwargs}
        room = {_LENGTH: _CONTEXT, "data.max_input_seq_length": LONGEST_PROMPT}
        miniature.replace(f"Prompts: of up to {LONGEST_PROMPT} bytes, as that has a token for each.", room)
    elif miniature.real.longest_prompt > LONGEST_PROMPT:
        miniature.replace(f"Prompts: of up to {LONGEST_PROMPT} tokens.", {"data.max_input_seq_length": LONGEST_PROMPT})
    if settings.name == "bytes":
        vocabulary, ends = None, [0]
        miniature.changes[f"{_GENERATION}.stop_token_ids"] = None
    tokenizer = Tokenizer(settings, vocabulary).hf
    # Random weights sample every id, so the vocabulary has no padding; tensor ranks need it even.
    tokenizer.add_tokens(["<|rehearsal|>"] * (len(tokenizer) % 2))
    tokenizer.save_pretrained(folder / "tokenizer")  # beside a config.json, it would load as that family's
    miniature.replace(
        f"The model: {_write_config(miniature, plan.model, len(tokenizer), ends, folder)}.",
        {"policy.model_name": str(folder), "policy.hf_config_overrides": {}, "policy.random_init": True},
    )
    miniature.changes["policy.tokenizer.name"] = str(folder / "tokenizer")
    return len(tokenizer)


def _write_config(miniature: Miniature, model: Model, vocabulary: int, ends: list[int], folder: Path) -> str:
    """Returns a description of the tiny model, for the report."""
    config = tiny_config(model, vocabulary, [token for token in ends if token < vocabulary], miniature.on_gpus)
    config["max_position_embeddings"] = max(model.architecture.context, _CONTEXT)
    if model.architecture.context < _CONTEXT and isinstance(model.architecture.rope.scaling, Yarn):
        config["rope_parameters"] = config["rope_parameters"] | {"original_max_position_embeddings": _CONTEXT}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    layers = ", ".join(map(str, kept_layers(model.architecture)))
    return f"a random {config['model_type']} of width {config['hidden_size']}, with layers like {layers}"


def _shrink_teachers(miniature: Miniature, plan: Plan, folder: Path, vocabulary: int, offline: bool) -> None:
    """Each environment gets an entry of its own. The real tokenizers are compared first, if they can be had."""
    real, size = miniature.real, plan.model.architecture.vocab_size
    folders, families = dict[str, str](), dict[str, Any]()
    for number, planned in enumerate(plan.teachers, start=1):
        teacher, tiny = planned.teacher, folder / f"teacher_{number}"
        ours, theirs = real.policy.tokenizer.name, teacher.config.tokenizer.name
        if offline and not all(name == "bytes" or locate(name).is_dir() for name in (ours, theirs)):
            miniature.replaced.append(f"The tokenizer of {theirs}: the miniature's; `check --data` compares the real.")
        else:
            Tokenizer(real.policy.tokenizer, size).require_same_as(teacher, size)
        description = _write_config(miniature, planned.model, vocabulary, [], tiny)
        miniature.replaced.append(f"{teacher.config.model_name}: {description}.")
        for name in teacher.environments:
            folders[name] = str(tiny)
            families[name] = teacher.config.model_dump(include={"model_family"}, exclude_none=True)
    shared = {"random_init": True, "tokenizer_name": miniature.changes["policy.tokenizer.name"]}
    miniature.changes |= {
        TEACHERS: folders,
        f"{DISTILLATION}.default_teacher_alias": None,
        f"{DISTILLATION}.default_teacher_cfg": shared,
        f"{DISTILLATION}.teacher_overrides": families,
    }
    section = real.on_policy_distillation
    if section.kl_over == "top_k" and section.topk_logits_k >= vocabulary:
        key = f"{DISTILLATION}.topk_logits_k"
        miniature.replace(f"{key}: {vocabulary // 2}, for that vocabulary.", {key: vocabulary // 2})


def _fit_names_to_the_model(miniature: Miniature, plan: Plan) -> None:
    """LoRA targets and FP8 exclusions may name layers that the miniature lacks."""
    if lora := plan.model.lora:
        merged = {weight.module for weight in plan.model.served_outline if lora.adapts(weight) and lora.merges(weight)}
        lists = {"target_modules": lora.targets, "merged_modules": merged, "exclude_modules": set[str]()}
        miniature.changes |= {f"{PEFT}.{key}": sorted(set(map(kind_of, names))) for key, names in lists.items()}
        miniature.replace("The adapter to start from: a new one.", {f"{PEFT}.restore_from": None})
    vllm, prefix = miniature.real.policy.generation.vllm_cfg, f"{_GENERATION}.vllm_cfg"
    kept = {f"{prefix}.{name}": min(1, getattr(vllm, name)) for name in LAYERS_IN_BF16}
    kept_out = kept | {f"{prefix}.quantization_ignored_layer_kws": None}
    miniature.replace("Kept out of FP8: at most a layer at each end.", kept_out)


def _shrink_data(miniature: Miniature, offline: bool) -> None:
    data = miniature.real.data
    for use in ("train", "validation"):
        entries = []
        for key, source in data.sources(use):
            rows = min(source.max_samples or ROWS + source.num_shots, ROWS + source.num_shots)
            path = source.data_path
            is_here = files_at(path) or locate(path).is_dir() if path else format_of(source).generate
            if offline and not is_here:
                miniature.replaced.append(f"{key}, {source.data_path or source.dataset_name}: generated sums.")
                fresh = dict.fromkeys(["data_path", "split", "subset"]) | {"input_key": "input", "output_key": "output"}
                if PromptTemplate.of(source, key).columns:
                    fresh |= dict.fromkeys(["prompt_file", "prompt_template"])
                # Training leaves out validation's prompts, so the two need different ones.
                source = source.model_copy(update=fresh | {"dataset_name": "Sums" if use == "train" else "Products"})
            entries.append(source.model_dump() | {"max_samples": rows})
        miniature.changes[f"data.{use}"] = entries
    miniature.replaced.append(f"Only the first {ROWS} rows of a data set are read; `check --data` reads all.")


def _shrink_step(miniature: Miniature) -> None:
    grpo, policy = miniature.real.online, miniature.real.policy
    group = min(GROUP, grpo.num_generations_per_prompt)
    updates = min(2, grpo.num_prompts_per_step * grpo.num_generations_per_prompt // policy.train_global_batch_size)
    miniature.replace(
        f"A step: {PROMPTS} prompts x {group} responses of up to {NEW_TOKENS} tokens, in {updates} update(s).",
        {
            "grpo.num_prompts_per_step": PROMPTS,
            "grpo.num_generations_per_prompt": group,
            "policy.train_global_batch_size": PROMPTS * group // updates,
            "policy.generation_batch_size": min(policy.generation_batch_size, PROMPTS * group),
            f"{_GENERATION}.max_new_tokens": min(NEW_TOKENS, policy.generation.max_new_tokens),
        },
    )
    miniature.changes |= {
        "grpo.max_num_epochs": 1000,
        "grpo.val_period": int(bool(grpo.val_period)),
        "grpo.val_start_at": -1,
        "grpo.max_val_samples": PROMPTS,
        "grpo.val_num_generations_per_prompt": max(
            [min(2, grpo.val_num_generations_per_prompt), *named_ks(miniature.real)]
        ),
        "grpo.stop_at_validation_threshold": grpo.stop_at_validation_metric and 1e9,
    }


def _ensure_a_gradient(miniature: Miniature) -> None:
    """A random model earns no reward, and ends no response."""
    real = miniature.real
    settings = {"reward_noise": NOISE, "num_workers": 1, "max_failure_rate": 0}
    miniature.replace(
        f"Rewards: your own, moved by up to {NOISE} so that a group's differ. One failure stops the rehearsal.",
        {f"env.{name}.{key}": value for name in real.env for key, value in settings.items()},
    )
    miniature.replace("grpo.overlong_filtering: off, as every response is cut.", {"grpo.overlong_filtering": False})
    if real.online.reward_shaping.enabled and real.online.reward_shaping.stop_properly_penalty_coef == 0:
        key = "grpo.reward_shaping.stop_properly_penalty_coef"
        miniature.replace(f"{key}: 0.5, as every response is cut.", {key: 0.5})
    if (scaling := real.online.reward_scaling).enabled:
        wide = {"source_min": min(-10, scaling.source_min), "source_max": max(10, scaling.source_max)}
        changes = {f"grpo.reward_scaling.{name}": bound for name, bound in wide.items()}
        miniature.replace("grpo.reward_scaling: a wider source range, so that it keeps that difference.", changes)
    rate = 1e-4 if miniature.on_gpus else 1e-3  # for the model's width
    miniature.replace(
        f"The learning rate: {rate} from the first step, so that stale weights would show.",
        {f"{_MEGATRON}.optimizer.lr": rate, f"{_MEGATRON}.scheduler.lr_warmup_iters": 0},
    )
    if real.asynchrony.max_age:
        key = f"{_GENERATION}.guard.max_drift_per_step"
        miniature.replace(f"{key}: 10, for that rate. Fresh tokens keep the usual limit.", {key: 10})


def _fit_to_gpus(miniature: Miniature, plan: Plan, folder: Path) -> None:
    real, changes, indexer = miniature.real, miniature.changes, plan.model.architecture.indexer
    kwargs = {k: v for k, v in (real.policy.generation.vllm_kwargs or {}).items() if k not in _VLLM_SIZES}
    changes |= engine_keys(real) | {f"{_GENERATION}.vllm_kwargs": kwargs | {"max_num_seqs": PROMPTS * GROUP}}
    length = changes.get(_LENGTH, real.policy.max_total_sequence_length)
    if indexer and real.policy.max_total_sequence_length > indexer.top_k:
        tokenizer = Tokenizer(real.changed(changes).policy.tokenizer, None).hf
        length = min(length + indexer.top_k, plan.model.architecture.context)
        filler = tokenizer.decode(tokenizer.encode(" ".join(map(str, range(indexer.top_k))))[: indexer.top_k])
        for number, (_, source) in enumerate(real.data.sources("train")):
            (file := folder / f"system_{number}.txt").write_text(f"{filler}\n{system_prompt_of(source) or ''}")
            changes["data.train"][number] |= {"system_prompt_file": str(file), "system_prompt": None}
        changes["data.max_input_seq_length"] = length
        miniature.replaced.append("Training prompts: after a system message of numbers, so that attention is sparse.")
    changes |= {_LENGTH: length, f"{_GENERATION}.vllm_cfg.max_model_len": length}


def _move_to_the_cpu(miniature: Miniature) -> None:
    embedded = {f"{_GENERATION}.vllm_cfg.{axis}_parallel_size": 1 for axis in ("tensor", "pipeline", "expert")}
    miniature.replace("vLLM: the embedded engine.", embedded | {f"{_GENERATION}.backend": EMBEDDED.backend})
    limits = {f"{_GENERATION}.guard.{name}": None for name in ("max_logprob_error", "max_probe_error")}
    miniature.replace("Precision: float32, with the guard's limits for it.", limits | {"policy.precision": "float32"})
    miniature.replace("Megatron's kernel for sparse attention: plain torch.", {SPARSE_KERNEL: "triton"})
    miniature.changes |= {"cluster.gpus_per_node": 0, "cluster.ranks_per_gpu": 1}


def _move_to_this_machine(miniature: Miniature, plan: Plan, folder: Path) -> None:
    """A miniature would fit beside its engine, so it is told to offload what the real run would."""
    real = miniature.real
    offload = plan_memory(real, plan, replace(gpu_here() or GPUS["H100"], taken=0)).offload
    miniature.replace("DeepEP: all-to-all.", {f"{_MEGATRON}.moe_enable_deepep": False})
    if real.cluster.in_process:
        miniature.replaced.append("Ray and every parallel axis: one process.")
    miniature.replace("W&B: off.", {"logger.wandb_enabled": False})
    dumps = {"write_dir": real.online.rollout_dumps.write_dir and str(folder / "dumps")}
    what = "Rollout dumps: the run generates and trains, and writes any into its own folder."
    miniature.replace(what, {"grpo.rollout_dumps": dumps})
    miniature.changes |= {
        "cluster.num_nodes": 1,
        "cluster.segment_size": None,
        "cluster.max_engine_restarts": 0,
        "cluster.max_policy_restarts": 0,
        f"{_GENERATION}.cpu_replicas": 1,
        f"{_GENERATION}.colocated.resources": {},
        f"{_GENERATION}.colocated.offload_policy": offload.moves_policy,
        f"{_GENERATION}.colocated.offload_engine": offload.engine,
        "logger.log_dir": str(folder / "logs"),
        "checkpointing.enabled": True,
        "checkpointing.checkpoint_dir": str(folder / "checkpoints"),
        "checkpointing.checkpoint_must_save_by": None,
    }
