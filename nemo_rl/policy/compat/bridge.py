"""Asks Megatron-Bridge how it would build a model. It reads a Hugging Face config, and writes JSON to a file.

It runs as a separate process, since Bridge imports without Transformer Engine only after these patches.
"""

import importlib
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nemo_rl.policy.compat.imports import import_megatron

_PACKAGE = "megatron.bridge"
MOCKED_PEFT_MODULES = ("lora", "lora_layers", "lora_merge", "canonical_lora", "adapter_wrapper", "utils")


def describe(config: dict[str, Any]) -> dict[str, Any]:
    if not (class_name := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config["model_type"])):
        raise LookupError(f"transformers has no language model of the type {config['model_type']}")
    bridge = _bridge_for(class_name)
    provider = bridge.provider_bridge(SimpleNamespace(config=AutoConfig.for_model(**config)))
    plain = importlib.import_module(f"{_PACKAGE}.models.gpt_provider").GPTModelProvider()
    settings = {name: value for name, value in vars(provider).items() if value != vars(plain).get(name)}
    if type(provider).provide is not type(plain).provide:
        settings["provide"] = type(provider)
    mapped = (mapping.hf_param for mapping in bridge.mapping_registry().mappings)
    names = {name for entry in mapped for name in ([entry] if isinstance(entry, str) else entry.values())}
    return {"class": class_name, "settings": settings, "tensors": sorted(names)}


def find_bridge(root: Path, class_name: str) -> tuple[Path, str]:
    """The file and the class that register `class_name`. Bridge's registry is filled only by importing every family."""
    registration = re.compile(rf'register_bridge\(\s*source="?{class_name}\b.*?^class (\w+)', re.DOTALL | re.MULTILINE)
    for file in sorted(root.glob("models/*/*.py")):
        if found := registration.search(file.read_text()):
            return file, found[1]
    raise LookupError(f"it has no bridge for {class_name}")


def _bridge_for(class_name: str) -> Any:
    """Imports one family's bridge. Empty packages stand in for those whose `__init__` would import all the others."""
    import_megatron()
    root = Path(str(getattr(find_spec(_PACKAGE), "origin", None))).parent
    file, name = find_bridge(root, class_name)
    for parts in ((), ("peft",), ("models",), ("models", "conversion"), ("models", file.parent.name)):
        package = ModuleType(".".join([_PACKAGE, *parts]))
        package.__path__, sys.modules[package.__name__] = [str(root.joinpath(*parts))], package
    sys.modules.update({f"{_PACKAGE}.peft.{module}": MagicMock() for module in MOCKED_PEFT_MODULES})
    return getattr(importlib.import_module(f"{_PACKAGE}.models.{file.parent.name}.{file.stem}"), name)()


if __name__ == "__main__":
    description = describe(json.load(sys.stdin))
    Path(sys.argv[1]).write_text(json.dumps(description, default=lambda value: getattr(value, "__name__", str(value))))
