"""What transformers needs besides the weights to give a reward model's scores: a class, and a padding token."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

logger = logging.getLogger(__name__)

_ENDING, _MODULE = "ForSequenceClassification", "modeling_reward_model"
_SOURCE = '''\
"""transformers has this family's layers, but no class that gives a sequence one score."""

from transformers import {config}, {family}PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification


class {family}ForSequenceClassification(GenericForSequenceClassification, {family}PreTrainedModel):
    config_class = {config}
'''


def padding_token(tokenizer: Any, stop_tokens: Sequence[int]) -> int | None:
    """transformers scores the last token that is not this one, so no conversation may end with it."""
    endings, own, end = _endings(tokenizer), tokenizer.pad_token_id, tokenizer.eos_token_id
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    if usable := [token for token in special if token not in (endings or (*stop_tokens, end))]:
        return int(min(usable, key=lambda token: (token == end, token != own, token in stop_tokens)))
    if len(endings) != 1:
        return None
    # The template closes every conversation with the only special token. Padding makes a token special, so the
    # one to take is written in a way that no text is, such as a byte-level vocabulary's word after a space.
    tokens = (token for token in reversed(range(len(tokenizer))) if token not in endings)
    return next((token for token in tokens if token not in _encoded(tokenizer, token)), None)


def _encoded(tokenizer: Any, token: int) -> list[int]:
    return list(tokenizer.encode(tokenizer.convert_ids_to_tokens(token) or "", add_special_tokens=False) or [token])


def _endings(tokenizer: Any) -> set[int]:
    """The last tokens of two conversations. It is empty if the template refuses them."""
    with suppress(TemplateError):
        chats = ([{"role": "user", "content": "a"}, {"role": "assistant", "content": text}] for text in "bc")
        texts = (tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats)
        return {token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)[-1:]}
    return set()


def has_own_class(config: dict[str, Any]) -> bool:
    return _class_in_transformers(config) is not None


def with_class(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config with the class that loads the model. If transformers has none, one is written into `folder`."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_MODELS

    if config.get("pad_token_id") is None:
        logger.warning("The tokenizer has no token to pad with, so transformers scores one conversation at a time.")
    if name := _class_in_transformers(config):
        return config | {"architectures": [name], "model_type": _model_type(config)}
    family = str(config["architectures"][0]).removesuffix(_ENDING)
    if config["model_type"] not in CAUSAL_MODELS or not hasattr(transformers, f"{family}PreTrainedModel"):
        logger.warning("transformers has no text model %s, so only nemo-rl can load this reward model.", family)
        return config
    source = _SOURCE.format(family=family, config=transformers.CONFIG_MAPPING[config["model_type"]].__name__)
    (folder / f"{_MODULE}.py").write_text(source)
    logger.info("transformers has no class for this reward model. Pass trust_remote_code=True for %s.py.", _MODULE)
    return config | {"auto_map": {f"AutoModel{_ENDING}": f"{_MODULE}.{family}{_ENDING}"}}


def _model_type(config: dict[str, Any]) -> str:
    """Kimi K2 has DeepSeek-V3's layers, and transformers knows them only by that name."""
    return "deepseek_v3" if config["model_type"] == "kimi_k2" else str(config["model_type"])


def _class_in_transformers(config: dict[str, Any]) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(_model_type(config))
