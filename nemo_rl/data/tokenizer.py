"""The tokenizer and its chat template."""

from typing import Any

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from nemo_rl.config.paths import locate
from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.examples import Example
from nemo_rl.data.files import read_text
from nemo_rl.models.hub import fetch
from nemo_rl.records.trajectory import Tokens

_FILES = [
    "config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.jinja",
]
_KEY = "policy.tokenizer"
_PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant: "


class Tokenizer:
    def __init__(self, config: TokenizerConfig, model_vocab_size: int | None) -> None:
        self.hf = _byte_tokenizer(model_vocab_size or 0) if config.name == "bytes" else _load(config.name)
        self.size = len(self.hf)
        if model_vocab_size and self.size > model_vocab_size:
            cause = f"It has {self.size} tokens, and the model only {model_vocab_size}."
            raise refuse(f"{_KEY}.name", cause, "Use the model's own tokenizer.")
        if config.chat_template:
            self.hf.chat_template = _read_template(config.chat_template)
        if not self.hf.chat_template:
            raise refuse(f"{_KEY}.name", "It has no chat template.", f"Give one as {_KEY}.chat_template.")
        self._template_kwargs = config.chat_template_kwargs or {}
        for name in self._template_kwargs:
            if name not in str(self.hf.chat_template):
                key = f"{_KEY}.chat_template_kwargs.{name}"
                raise refuse(key, f"The chat template never uses {name}.", "Check its spelling, or remove it.")

    def encode(self, example: Example) -> Tokens:
        try:
            text = self.hf.apply_chat_template(
                example.messages, add_generation_prompt=True, tokenize=False, **self._template_kwargs
            )
            # The template has placed every special token, so the tokenizer adds no second BOS.
            tokens = self.hf.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # a template can raise anything, and the Rust tokenizer raises bare Exception
            cause = f"The chat template or the tokenizer failed on {example.place}: {error}."
            raise refuse(f"{_KEY}.chat_template", cause, "Correct the template, or that row.") from None
        if not tokens:
            raise refuse(f"{_KEY}.chat_template", f"It renders {example.place} as nothing.", "Correct the template.")
        return np.array(tokens, np.int32)


def _load(name: str) -> Any:
    folder = fetch(name, f"{_KEY}.name", _FILES)
    remedy = f"Name a tokenizer with {_KEY}.name; `bytes` suits random weights."
    if not any(folder.glob("tokenizer*")):  # transformers would make an empty one from config.json
        raise refuse(f"{_KEY}.name", f"{name} has no tokenizer files.", remedy)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise refuse(f"{_KEY}.name", f"It cannot be loaded: {str(error).splitlines()[0]}", remedy) from None


def _read_template(text: str) -> str:
    if not text.endswith(".jinja"):
        if "messages" not in text:
            raise refuse(
                f"{_KEY}.chat_template", "It never uses `messages`.", "Give a Jinja template or a .jinja file."
            )
        return text
    return read_text(locate(text))


def _byte_tokenizer(size: int) -> Any:
    """A token for each byte. Numbered words fill the rest, since random weights sample every id."""
    vocabulary = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary += [f"Ġ{number}" for number in range(len(vocabulary), size)]
    backend = Backend(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<eos>", eos_token="<eos>", chat_template=_PLAIN_TEMPLATE
    )
