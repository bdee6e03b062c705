"""What the patches in policy/compat assume about Megatron and Megatron-Bridge. A new release may break these."""

import ast
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from megatron import core
from megatron.core.optimizer import clip_grads

from nemo_rl.policy.compat import cpu
from nemo_rl.policy.compat.bridge import MOCKED_PEFT_MODULES, find_bridge


@pytest.fixture(scope="module")
def bridge_root():
    return Path(find_spec("megatron.bridge").origin).parent


def registrations(file):
    """By Python's own parser: each transformers class in a `register_bridge` decorator, with the decorated class."""
    for node in ast.parse(file.read_text()).body:
        for decorator in node.decorator_list if isinstance(node, ast.ClassDef) else ():
            if isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("register_bridge"):
                (source,) = (keyword.value for keyword in decorator.keywords if keyword.arg == "source")
                yield ast.unparse(source).strip("'"), node.name


def test_the_search_finds_the_bridge_of_each_language_model(bridge_root):
    expected = {}
    for file in bridge_root.glob("models/*/*bridge*.py"):
        for source, name in registrations(file):
            if re.fullmatch(r"\w+ForCausalLM", source):
                expected.setdefault(source, []).append((file, name))
    assert {"MistralForCausalLM", "OlmoeForCausalLM"} < expected.keys()
    assert [source for source, bridges in expected.items() if find_bridge(bridge_root, source) not in bridges] == []
    with pytest.raises(LookupError, match="no bridge for Mistral"):
        find_bridge(bridge_root, "Mistral")


def test_every_peft_module_that_bridges_conversion_imports_is_mocked_and_exists(bridge_root):
    sources = "".join(file.read_text() for file in bridge_root.glob("models/conversion/*.py"))
    imported = set(re.findall(r"(?m)^from megatron\.bridge\.peft\.(\w+) import", sources))
    assert imported and imported <= set(MOCKED_PEFT_MODULES) <= {file.stem for file in bridge_root.glob("peft/*.py")}


def test_only_megatrons_optimizers_compare_a_tensors_type_with_cudas():
    root = Path(core.__file__).parent
    comparing = [file for file in root.rglob("*.py") if re.search(r"\.type\(\).*torch\.cuda\.", file.read_text())]
    assert {file.relative_to(root).parts[0] for file in comparing} == {"optimizer"}


def test_megatrons_optimizers_alone_take_a_cpu_tensor_for_a_gpus(monkeypatch):
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3.0, 4.0])
    monkeypatch.setattr(clip_grads, "torch", cpu._TorchWithoutGpu())
    monkeypatch.setattr(torch.Tensor, "type", torch._C.TensorBase.type)
    with pytest.raises(AssertionError):  # once this stops failing, the patch can go
        clip_grads.clip_grad_by_total_norm_fp32([weight], 1, 5)
    monkeypatch.setattr(torch.Tensor, "type", cpu._type_name)
    clip_grads.clip_grad_by_total_norm_fp32([weight], 1, 5)
    torch.testing.assert_close(weight.grad, torch.tensor([0.6, 0.8]))
    assert weight.type() == "torch.FloatTensor"


def test_the_driver_names_the_workers_methods_without_importing_megatron():
    imports = "import sys, nemo_rl.policy.group, nemo_rl.policy.lora.pool; sys.exit('megatron.core' in sys.modules)"
    subprocess.run([sys.executable, "-c", imports], check=True)
