"""A model family is a function from a `config.json` to an `Architecture`: a built-in one, Bridge's or the user's."""

import re
import traceback
from collections.abc import Callable

from nemo_rl.config.import_paths import import_function
from nemo_rl.config.problems import RecipeError, refuse
from nemo_rl.config.schema.engines import EngineType
from nemo_rl.models import (
    bridged,
    deepseek,
    gemma,
    glm,
    glm5_next,
    gpt_oss,
    llama,
    minimax,
    nemotron,
    olmo,
    qwen,
    qwen3_5,
)
from nemo_rl.models.architecture import Architecture
from nemo_rl.models.blocks import weight_table
from nemo_rl.models.hf_config import HfConfig

MODEL_FAMILY = "policy.model_family"
_OURS = re.compile(r"importlib|/nemo_rl/(models|config)/|/pathlib|^<")  # frames that say nothing about the user's code
# By `model_type`: transformers' class, and the family.
FAMILIES: dict[str, tuple[str, Callable[[HfConfig, EngineType], Architecture]]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "qwen2": ("Qwen2ForCausalLM", qwen.qwen2),
    "qwen3": ("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "qwen3_next": ("Qwen3NextForCausalLM", qwen3_5.qwen3_next),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", qwen3_5.dense),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", qwen3_5.moe),
    "olmo2": ("Olmo2ForCausalLM", olmo.olmo2),
    "gpt_oss": ("GptOssForCausalLM", gpt_oss.gpt_oss),
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.v3),
    "deepseek_v32": ("DeepseekV32ForCausalLM", deepseek.v32),
    "kimi_k2": ("DeepseekV3ForCausalLM", deepseek.v3),
    "glm4_moe": ("Glm4MoeForCausalLM", glm.glm45),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", glm.glm47_flash),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", glm.glm5),
    "glm5_next": ("Glm5NextForCausalLM", glm5_next.flash),
    "glm5_next_text": ("Glm5NextForCausalLM", glm5_next.flash),
    "minimax_m2": ("MiniMaxM2ForCausalLM", minimax.m2),
    "gemma3_text": ("Gemma3ForCausalLM", gemma.gemma3),
    "nemotron_h": ("NemotronHForCausalLM", nemotron.nemotron_h),
}
MULTIMODAL = ("qwen3_5", "qwen3_5_moe", "kimi_k25", "gemma3", "glm5_next")  # only their text model is loaded
NESTED = "text_model_of"  # a key of ours, in a config whose language model transformers loads with its vision tower


def read_architecture(config: HfConfig, engine: EngineType, path: str | None) -> tuple[str, Architecture]:
    """The name of the model's class in the engines, and its architecture. `path` names the user's family."""
    if description := config.stored.get(bridged.KEY):
        return description["class"], bridged.read(config, engine)
    class_name, family = FAMILIES.get(kind := str(config.get("model_type")), (None, None))
    if path:
        return class_name or _class_in(config), _call(path, config, engine)
    if not (class_name and family):
        known, others = (
            ", ".join(dict.fromkeys([*FAMILIES, *MULTIMODAL])),
            f"For others, see {MODEL_FAMILY} and policy.{bridged.KEY}.",
        )
        raise config.lacks("model_type", f"the family {kind} is not implemented, only {known}. {others}")
    return class_name, family(config, engine)


def unknown_to(library: str, name: str) -> RecipeError:
    """An engine's refusal of a user's family. Engines share no model code with the trainer."""
    cause = f"The function describes the model only to the trainer. The engine runs {library}, which has no {name}."
    return refuse(MODEL_FAMILY, cause, f"Install a {library} that has it, or use another policy.generation.backend.")


def _class_in(config: HfConfig) -> str:
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    raise config.error("architectures", "architectures should list the model's class, by which vLLM finds it.")


def _call(path: str, config: HfConfig, engine: EngineType) -> Architecture:
    failure, remedy = "It cannot be imported", "Write module.function, or path/to/file.py:function."
    try:
        family = import_function(path)
        failure, remedy = "It failed", "Define it as family(config, engine), and return an Architecture."
        if type(architecture := family(config, engine)) is not Architecture:  # workers could not unpickle a subclass
            raise refuse(MODEL_FAMILY, f"It returned {architecture!r:.80}.", remedy)
        weight_table(architecture, every_expert=False)  # fails here, and not later, if a part has the wrong type
    except RecipeError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _OURS.search(frame.filename)]
        place = f" ({frames[0].filename}:{frames[0].lineno})" if frames else ""
        raise refuse(MODEL_FAMILY, f"{failure}: {type(error).__name__}: {error!s:.500}{place}.", remedy) from None
    return architecture
