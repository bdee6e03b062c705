"""References for an adapter: its maths in float64 on transformers' model, and PEFT."""

import re

import torch
from peft import PeftModel
from torch.func import functional_call

from tests.support.models import load_reference, name_in_table
from tests.support.recipes import lora

EVERYTHING = "[all-linear,experts.down_proj,lm_head]"


def trained_adapter(**settings):
    """With a B of zeros, A would have no gradient and the adapter no effect."""
    return lora(**{"lora_B_init_method": "normal", "dim": 4, "alpha": 12} | settings)


class Float64:
    """Calls like the model, with `W + scale * B @ A` for each weight that has factors."""

    def __init__(self, folder, factors, scale=3):
        self._model = load_reference(folder, torch.float64, experts_implementation="eager")
        self.factors = {name: tensor.double().requires_grad_() for name, tensor in factors.items()}
        self._scale, self.device = scale, self._model.device

    def __call__(self, ids, **options):
        weights = {}
        for name, weight in self._model.named_parameters(remove_duplicate=False):
            module, _, kind = name_in_table(name).rpartition(".")
            if module.endswith(".experts") and self._model.config.model_type == "gpt_oss":
                weights[name] = torch.stack(
                    [self._adapted(f"{module}.{n}.{kind}", w.t()).t() for n, w in enumerate(weight)]
                )
            elif module.endswith(".experts"):
                parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
                experts = [
                    torch.cat(
                        [
                            self._adapted(f"{module}.{n}.{p}", w)
                            for p, w in zip(parts, own.chunk(len(parts)), strict=True)
                        ]
                    )
                    for n, own in enumerate(weight)
                ]
                weights[name] = torch.stack(experts)
            else:
                weights[name] = self._adapted(module, weight) if kind == "weight" else weight
        return functional_call(self._model, weights, (ids,), options, tie_weights=False)

    def _adapted(self, module, weight):
        shared = re.sub(r"experts\.\d+", "experts", module)
        a, b = (
            self.factors.get(f"{module}.lora_{kind}.weight", self.factors.get(f"{shared}.lora_{kind}.weight"))
            for kind in "AB"
        )
        return weight.detach() if a is None else weight.detach() + self._scale * b @ a


def in_peft(base, adapter):
    return PeftModel.from_pretrained(load_reference(base), adapter, is_trainable=True).eval()
