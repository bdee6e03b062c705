"""Loading a tokenizer from a folder or the Hub, or making the built-in one."""

from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from nemo_rl.config.problems import refuse
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.models.hub import fetch

_FILES = ["config.json", "tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "*.jinja"]
_KEY = "policy.tokenizer"
_PLAIN_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "\n\n{% endfor %}assistant: "
)


def load_tokenizer(config: TokenizerConfig, model_vocab_size: int | None) -> Any:
    name, runs_its_code = config.name, config.trust_remote_code
    if name == "bytes":
        return _byte_tokenizer(model_vocab_size or 0)
    folder = fetch(name, f"{_KEY}.name", _FILES + ["*.py", "*.model"] * runs_its_code)
    remedy = f"Name a tokenizer with {_KEY}.name; `bytes` suits random weights."
    if not any(folder.glob("tokenizer*")):  # transformers would make an empty one from config.json
        raise refuse(f"{_KEY}.name", f"{name} has no tokenizer files.", remedy)
    blank = {"config": PreTrainedConfig()} if runs_its_code else {}  # or the model's own config class would run too
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=runs_its_code, **blank)
    except (OSError, ValueError, KeyError, ImportError) as error:
        if "trust_remote_code" in str(error):
            remedy = f"Read that code, and set {_KEY}.trust_remote_code to true."
        raise refuse(f"{_KEY}.name", f"It cannot be loaded: {str(error).splitlines()[0]}", remedy) from None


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
