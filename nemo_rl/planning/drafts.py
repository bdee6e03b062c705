"""What speculative decoding asks of the model and of its draft, and the memory that an EAGLE draft takes."""

from collections.abc import Iterator

from nemo_rl.config.problems import Problem, RecipeError
from nemo_rl.config.schema.generation import EAGLE, GenerationConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.models.eagle import DRAFT_MODEL, EagleDraft, find_draft
from nemo_rl.models.hub import Unavailable
from nemo_rl.models.model import Model

_SPECULATION, _VLLM = "policy.generation.vllm_kwargs.speculative_config", "policy.generation.vllm_cfg"
_MTP_METHODS = ("mtp", "deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp")
_KEYS = ("method", "num_speculative_tokens", "draft_tensor_parallel_size", "enforce_eager", "max_model_len")
_OFF = ({_SPECULATION: None},)
_LEAST_LAYERS = 7  # vLLM's choice is layer 2, the middle one and the third from the end
# vLLM's classes that give out no hidden states.
WITHOUT_EAGLE = ("Glm4MoeForCausalLM", "Glm4MoeLiteForCausalLM", "Gemma3ForCausalLM")


def draft_problems(policy: PolicyConfig, model: Model | None) -> Iterator[Problem]:
    generation, settings = policy.generation, policy.generation.speculation
    if not isinstance(settings, dict) or settings.get("method") not in (*_MTP_METHODS, EAGLE):
        cause = "Refused: drafts other than the model's own MTP layer and EAGLE-3 are not implemented."
        yield Problem(_SPECULATION, cause, f"Set its method to mtp or {EAGLE}, or remove it.", fixes=_OFF)
        return
    keys = _KEYS if generation.drafts_with_mtp else (*_KEYS, "model")
    for name in settings.keys() - set(keys):
        cause = f"Refused: other settings than {', '.join(keys)} are not implemented."
        yield Problem(f"{_SPECULATION}.{name}", cause, "Remove it.")
    if type(count := settings.get("num_speculative_tokens")) is not int or count < 1:
        key = f"{_SPECULATION}.num_speculative_tokens"
        yield Problem(key, "It should be a whole number from 1.", "Set it to 1, say.", fixes=({key: 1},))
    if generation.vllm_cfg.pipeline_parallel_size > 1:
        cause = "Refused: a draft under pipeline parallelism is not implemented."
        yield Problem(_SPECULATION, cause, "Remove it, or use one stage.", (f"{_VLLM}.pipeline_parallel_size",), _OFF)
    yield from _mtp_problems(model) if generation.drafts_with_mtp else _eagle_problems(generation, model)


def unread_draft(generation: GenerationConfig) -> Problem | None:
    """Why the draft's config.json is not here. It may be where the job will run."""
    found = find_draft(generation.draft_model) if generation.draft_model else None
    return found.problems[0] if isinstance(found, Unavailable) else None


def eagle_bytes(policy: PolicyConfig) -> tuple[float, float]:
    """On one GPU of an engine: the draft's weights, and its KV cache for a token."""
    generation = policy.generation
    if not (generation.draft_model and isinstance(draft := find_draft(generation.draft_model), EagleDraft)):
        return 0, 0
    ranks, item = _ranks(generation), policy.engine_item_bytes
    return item * draft.parameters / ranks, item * draft.cached_values / min(ranks, draft.kv_heads)


def _ranks(generation: GenerationConfig) -> int:
    is_whole = generation.speculation.get("draft_tensor_parallel_size") == 1
    return 1 if is_whole else generation.vllm_cfg.tensor_parallel_size


def _mtp_problems(model: Model | None) -> Iterator[Problem]:
    if model and model.architecture.mtp_layers != 1:
        cause = f"Drafting takes one multi-token prediction layer, and the model has {model.architecture.mtp_layers}."
        cause = "Refused: this family's MTP layer is not read." if model.architecture.linear_attention else cause
        yield Problem(_SPECULATION, cause, "Remove it.", fixes=_OFF)


def _eagle_problems(generation: GenerationConfig, model: Model | None) -> Iterator[Problem]:
    if not generation.draft_model:
        yield Problem(DRAFT_MODEL, "An EAGLE draft is a model of its own.", "Give its folder or Hub name.", fixes=_OFF)
    elif isinstance(draft := find_draft(generation.draft_model), RecipeError):
        yield from () if isinstance(draft, Unavailable) else draft.problems
    elif model:
        for cause in _misfits(draft, model, _ranks(generation)):
            yield Problem(DRAFT_MODEL, cause, "Name a draft that fits, or remove speculative_config.", fixes=_OFF)
    if model and (name := model.hf_config["architectures"][0]) in WITHOUT_EAGLE:
        cause = f"Refused: vLLM's {name} gives no hidden states to an EAGLE-3 draft."
        yield Problem(_SPECULATION, cause, "Remove it, or use mtp if the model has such a layer.", fixes=_OFF)


def _misfits(draft: EagleDraft, model: Model, ranks: int) -> Iterator[str]:
    shape = model.architecture
    if draft.target_hidden_size != shape.hidden_size:
        yield f"The draft is for a hidden size of {draft.target_hidden_size}, and the policy has {shape.hidden_size}."
    if draft.vocab_size != shape.vocab_size:
        yield f"The draft is for a vocabulary of {draft.vocab_size} tokens, and the policy has {shape.vocab_size}."
    if (last := max(draft.target_layers, default=0)) > shape.num_layers:
        yield f"The draft reads the input of layer {last}, and the policy has {shape.num_layers} layers."
    if not draft.target_layers and shape.num_layers < _LEAST_LAYERS:
        yield f"The draft names no layers to read, and vLLM finds three only in a policy of {_LEAST_LAYERS} or more."
    if draft.heads % ranks:
        yield f"The draft's {draft.heads} heads cannot be divided among {ranks} tensor-parallel ranks."
