"""From a recipe's `model_name` to the model's architecture and table."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import Problem, RecipeError, refuse
from nemo_rl.config.schema.engines import ENGINE_TYPES
from nemo_rl.config.schema.peft import PeftConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.tree import merged
from nemo_rl.errors import closest, did_you_mean
from nemo_rl.models import bridged
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.base_precision import published_quantisation, read_quantisation
from nemo_rl.models.blocks import weight_table
from nemo_rl.models.families import MULTIMODAL, NESTED, read_architecture
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.hub import fetch, read_json
from nemo_rl.models.locations import QUANTISATIONS, is_readable
from nemo_rl.models.lora import Lora
from nemo_rl.models.published import PUBLISHED
from nemo_rl.models.quantised import Form, Quantisation
from nemo_rl.models.saved import find_saved
from nemo_rl.models.table import SCORE_HEAD, Role, Weight
from nemo_rl.models.targets import PEFT, choose_targets

_CLASSIFIER = "ForSequenceClassification"


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    hf_config: dict[str, Any]  # as the engines see it
    end_tokens: tuple[int, ...]
    cut_short: bool  # the recipe keeps only a checkpoint's first layers
    lora: Lora | None = None
    generation_config: dict[str, Any] = field(default_factory=dict)  # the base's, which an export keeps
    family: str | None = None  # the import path of the user's function, if one described the model
    has_new_head: bool = False  # the starting weights are a language model's, and lack the score head
    quantisation: Quantisation | None = None  # of an adapter's frozen base

    @cached_property
    def table(self) -> list[Weight]:
        return weight_table(self.architecture)

    @cached_property
    def outline(self) -> dict[int | None, list[Weight]]:
        """The table by layer, with one expert standing for all: 60,000 entries would take seconds to go through."""
        layers: dict[int | None, list[Weight]] = {}
        for weight in weight_table(self.architecture, every_expert=False):
            layers.setdefault(weight.layer, []).append(weight)
        return layers

    @property
    def served_outline(self) -> list[Weight]:
        """The entries of `outline` that an engine serves, which leaves out an MTP layer."""
        return [weight for layer in [None, *range(self.architecture.num_layers)] for weight in self.outline[layer]]

    def with_factors(self, weights: Iterable[Weight]) -> list[Weight]:
        """The weights as the trainer holds them. Under LoRA, their A and B factors follow."""
        weights = list(weights)
        return [*map(self.as_held, weights), *(self.lora.factors(weights) if self.lora else ())]

    def as_held(self, weight: Weight) -> Weight:
        """Under LoRA a weight is frozen, except for a score head, which is trained in float32 as the factors are."""
        if self.lora is None:
            return weight
        return replace(weight, float32=True) if weight.name == SCORE_HEAD else replace(weight, role=Role.FROZEN)

    def form_of(self, weight: Weight) -> Form | None:
        """The form that a weight is held in, if it is a quantised matrix of a frozen base."""
        return self.quantisation.form if self.quantisation and self.quantisation.covers(weight) else None

    def with_score_head(self) -> "Model":
        """The model as transformers' class for sequence classification with one label has it."""
        name = re.sub(r"ForCausalLM$", _CLASSIFIER, self.hf_config["architectures"][0])
        labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        architecture = replace(self.architecture, score_head=True, tied_head=False)
        return replace(self, architecture=architecture, hf_config=self.hf_config | labels | {"architectures": [name]})

    def name_in_peft(self, name: str) -> str:
        """A module's or a tensor's name in the model that transformers loads from the base."""
        name = self.architecture.names.loaded(name)
        is_nested = NESTED in self.hf_config or self.hf_config.get("model_type") == "glm5_next"
        return re.sub(r"^model\.", "model.language_model.", name) if is_nested else name

    def without_vision_tower(self) -> "Model":
        """As an export holds it."""
        return replace(self, hf_config={name: value for name, value in self.hf_config.items() if name != NESTED})

    def copies(self, weight: Weight) -> int:
        """How many tensors an entry of the outline stands for."""
        return self.architecture.experts.count if self.architecture.experts and weight.expert is not None else 1

    @property
    def parameters(self) -> int:
        """The number of parameters as transformers counts it, without an MTP layer or the routers' biases."""
        counted = (w for w in self.served_outline if w.role is not Role.CARRIED and not w.float32)
        return sum(weight.size * self.copies(weight) for weight in counted)

    @property
    def adapter_parameters(self) -> int:
        factors = self.lora.factors(self.served_outline) if self.lora else []
        return sum(factor.size * self.copies(factor) for factor in factors)

    @cached_property
    def weights(self) -> list[Weight]:
        """The tensors that give the next token's distribution, which are those that an engine needs."""
        return self.weights_with_mtp(0)

    def weights_with_mtp(self, mtp_layers: int) -> list[Weight]:
        layers = self.architecture.num_layers + mtp_layers
        return [weight for weight in self.table if weight.role is not Role.CARRIED and (weight.layer or 0) < layers]


def read_model(policy: PolicyConfig, use_published_sizes: bool = False) -> Model:
    """With `use_published_sizes`, a model whose sizes ship with the package is not looked up."""
    name, generation = policy.model_name, {}
    if (saved := find_saved(name)) and policy.random_init:
        cause = f"The weights of the checkpoint {name} would be replaced by random ones."
        fixes = ({"policy.random_init": False},)
        raise RecipeError([Problem("policy.random_init", cause, "Set it to false.", ("policy.model_name",), fixes)])
    if locate(name).is_file():
        stored = read_json(locate(name))
    elif use_published_sizes and has_published_sizes(name):
        stored = PUBLISHED[name]
    else:
        folder = fetch(name, "policy.model_name", ["config.json", "generation_config.json"])
        stored, file = read_json(folder / "config.json"), folder / "generation_config.json"
        generation = read_json(file) if file.exists() else {}
    overrides = policy.hf_config_overrides or {}
    stored = {key: value for key, value in stored.items() if key != bridged.KEY}  # an export's may be out of date
    if policy.megatron_bridge and policy.model_family:
        raise refuse("policy.megatron_bridge", "policy.model_family describes the model too.", "Remove one of the two.")
    if policy.megatron_bridge:
        stored[bridged.KEY] = bridged.ask_bridge(merged(stored, overrides))
    model = describe(HfConfig(stored, overrides), policy.generation.backend, generation, policy.model_family)
    if policy.reward_model_cfg.enabled and not model.architecture.score_head:
        model = replace(model.with_score_head(), has_new_head=True)
    elif model.architecture.score_head and not policy.reward_model_cfg.enabled:
        cause = "It is a reward model, which gives scores and no tokens."
        raise refuse("policy.model_name", cause, "Name a language model.")
    if not (peft := policy.megatron_cfg.peft).enabled:
        return model
    model = _adapted(model, peft)
    if peft.restore_from and saved and saved.has_adapter(model.lora):
        raise refuse(
            f"{PEFT}.restore_from", f"{name} holds the adapter to start from already.", "Remove one of the two."
        )
    if not (form := peft.base_precision):
        return model
    source = None if policy.random_init else name
    if source and use_published_sizes and has_published_sizes(name):
        return replace(model, quantisation=published_quantisation(form, name, model.architecture))
    return replace(model, quantisation=read_quantisation(form, source, model.architecture, model.lora))


def _adapted(model: Model, config: PeftConfig) -> Model:
    lora = choose_targets(config, model.served_outline)
    if lora.unties:
        untied = replace(model.architecture, tied_head=False)
        model = replace(model, architecture=untied, hf_config=model.hf_config | {"tie_word_embeddings": False})
    return replace(model, lora=lora)


def has_published_sizes(name: str) -> bool:
    return name in PUBLISHED and not locate(name).exists()


def describe(config: HfConfig, backend: str, generation_config: dict[str, Any], family: str | None = None) -> Model:
    if (kind := config.get("model_type")) in MULTIMODAL and "text_config" in config.stored:
        config = config.text_model()
        config.values |= {NESTED: kind} if kind == "gemma3" else {}
    if (quantization := config.get("quantization_config")) and not is_readable(quantization):
        raise config.lacks("quantization_config", f"the weights are quantised, and only {QUANTISATIONS} can be read.")
    config.values.pop("quantization_config", None)  # the trainer dequantises as it reads, so engines never see it
    class_name, architecture = read_architecture(config, ENGINE_TYPES[backend], family)
    ends = [config.get("eos_token_id", []), generation_config.get("eos_token_id") or []]
    end_tokens = [token for entry in ends for token in (entry if isinstance(entry, list) else [entry])]
    if any(type(token) is not int for token in end_tokens):
        raise config.error("eos_token_id", "eos_token_id should be a token's number, or a list of them.")
    if unknown := sorted(config.overrides.keys() - config.known):
        section, cause = "policy.hf_config_overrides", "This is an unknown key for this model."
        raise RecipeError(unknown_key(section, name, config.overrides[name], config.known, cause) for name in unknown)
    model = Model(
        architecture,
        {name: value for name, value in config.values.items() if name != "auto_map"} | {"architectures": [class_name]},
        tuple(dict.fromkeys(end_tokens)),
        cut_short=architecture.num_layers < config.stored.get("num_hidden_layers", 0),
        generation_config=generation_config,
        family=family,
    )
    if _CLASSIFIER not in str(config.stored.get("architectures")):
        return model
    if (labels := config.stored.get("num_labels") or len(config.stored.get("id2label", ())) or 2) != 1:
        raise config.lacks("id2label", f"the model classifies into {labels} labels, and a reward model has one.")
    return model.with_score_head()


def unknown_key(section: str, name: str, value: Any, known: Iterable[str], cause: str) -> Problem:
    """A problem with a key of a free-form section, whose fix moves the value to the likeliest known key."""
    key, near = f"{section}.{name}", closest(name, known)
    fixes = tuple({key: ..., f"{section}.{meant}": value} for meant in near)
    return Problem(key, cause, did_you_mean(near, "Remove it."), fixes=fixes)
