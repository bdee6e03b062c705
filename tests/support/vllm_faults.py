from unittest.mock import patch

import psutil

from nemo_rl.generation.vllm.arguments import engine_arguments
from nemo_rl.generation.vllm.engine import VllmEngine
from nemo_rl.generation.vllm.extension import RefitExtension


class KeepsItsPrefixCache(VllmEngine):
    def __init__(self, spec, seat):
        super().__init__(spec, seat)

        async def pretend():
            return True

        self._llm.reset_prefix_cache = pretend


class LosesItsCoreTwice(VllmEngine):
    """The first one's freezes in the second step, and its replacement's dies in a refit."""

    _is_first = False

    async def generate(self, request):
        self._is_first |= self._version == 0
        if self._is_first and self._version == 1:
            for child in psutil.Process().children():
                child.suspend()
        return await super().generate(request)

    async def receive(self, round_):
        if self._version == 4:  # its replacement starts at a later version
            for child in psutil.Process().children():
                child.kill()
        await super().receive(round_)


class AdaptsNoQueries(VllmEngine):
    """Its workers take the tensors and apply none, as a model class that multiplies by the matrix itself would."""

    def __init__(self, spec, seat):
        with patch("nemo_rl.generation.vllm.engine.engine_arguments", _with_forgetful_workers):
            super().__init__(spec, seat)


def _with_forgetful_workers(*arguments):
    own = engine_arguments(*arguments)
    own.worker_extension_cls = f"{__name__}.Forgetful"
    return own


class Forgetful(RefitExtension):
    def refit_destination(self, engine):
        for name, module in self.get_model().named_modules():
            if name.endswith(".q_b_proj"):
                module.forward = module.base_layer.forward
        return super().refit_destination(engine)
