"""vLLM does not sleep on a CPU. These engines lose the very parameters that it would discard on a GPU."""

from dataclasses import replace
from unittest.mock import patch

from nemo_rl.generation.vllm.arguments import engine_arguments
from nemo_rl.generation.vllm.drafts import EagleExtension
from nemo_rl.generation.vllm.engine import VllmEngine


class Discarding(EagleExtension):
    def discard_parameters(self, heeds_the_names):
        if not heeds_the_names:
            self.model_config.sleep_preserve_parameter_names = []
        discarded = self._discardable_parameters(self.get_model())
        for parameter in self._get_sleep_parameters(self.get_model()).values():
            if parameter.untyped_storage().data_ptr() in discarded:
                parameter.data.zero_()


class SleepsAsOnAGpu(VllmEngine):
    heeds_the_names = True

    def __init__(self, spec, rank):
        def arguments(*given):
            return replace(engine_arguments(*given), worker_extension_cls=f"{__name__}.Discarding")

        with patch("nemo_rl.generation.vllm.engine.engine_arguments", arguments):
            super().__init__(spec, rank)

    async def sleep(self):
        await super().sleep()
        await self._llm.collective_rpc("discard_parameters", args=(self.heeds_the_names,))


class LosesItsDraft(SleepsAsOnAGpu):
    heeds_the_names = False
