import asyncio
from types import SimpleNamespace

import torch

from nemo_rl.distributed import offloading
from nemo_rl.generation.engine import LoadSpec
from nemo_rl.models.model import read_model
from nemo_rl.refit.weight_sets import WeightSet
from tests.support.engines import embedded_engine
from tests.support.recipes import lora, on_checkpoint, tiny


def test_under_lora_the_base_goes_to_the_host_once_and_merged_weights_each_time(checkpoints, monkeypatch):
    adapter = read_model(tiny(*on_checkpoint(checkpoints["glm5.2"]), *lora()).policy).lora
    engine = embedded_engine(checkpoints["glm5.2"], *lora(), loading=LoadSpec(lora=adapter), offload="everything")
    engine._device, engine._receiver = SimpleNamespace(type="cuda"), SimpleNamespace(begin=lambda *arguments: None)
    parameters, copy, copied = dict(engine._model.named_parameters()), offloading._copy, []
    merged = [tensor for name, tensor in parameters.items() if "kv_b_proj" in name]

    def counting(targets, sources, ready):
        copied.extend(source.nbytes for source in sources)
        copy(targets, sources, ready)

    def sleep_and_refit(weight_set):
        """The bytes that went to the host."""
        before = {name: tensor.clone() for name, tensor in parameters.items()}
        copied.clear()
        asyncio.run(engine.sleep())
        sent = sum(copied)
        assert not any(tensor.untyped_storage().nbytes() for tensor in parameters.values())
        asyncio.run(engine.begin_refit(weight_set))
        assert weight_set is WeightSet.MODEL or all(torch.equal(parameters[name], before[name]) for name in before)
        for tensor in parameters.values() if weight_set is WeightSet.MODEL else merged:
            tensor.normal_()
        return sent

    monkeypatch.setattr(offloading, "_copy", counting)
    whole, part = (sum(tensor.nbytes for tensor in own) for own in (parameters.values(), merged))
    sent = list(map(sleep_and_refit, [WeightSet.MODEL, WeightSet.ADAPTER, WeightSet.ADAPTER, WeightSet.ADAPTER]))
    assert sent == [whole, whole, part, part] and 0 < part < whole / 10
