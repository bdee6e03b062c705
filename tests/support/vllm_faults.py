from nemo_rl.generation.vllm.engine import VllmEngine


class KeepsItsPrefixCache(VllmEngine):
    def __init__(self, spec, seat):
        super().__init__(spec, seat)

        async def pretend():
            return True

        self._llm.reset_prefix_cache = pretend
