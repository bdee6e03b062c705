import asyncio
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from nemo_rl.generation.vllm.arguments import engine_arguments
from nemo_rl.generation.vllm.engine import VllmEngine
from nemo_rl.generation.vllm.extension import RefitExtension
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.refit.weight_sets import WeightSet
from tests.support.delta_refits import Recording
from tests.support.faults import with_first_values
from tests.support.processes import writers_of


class KeepsItsPrefixCache(VllmEngine):
    def __init__(self, spec, rank):
        super().__init__(spec, rank)

        async def pretend():
            return True

        self._llm.reset_prefix_cache = pretend


class AbortsALongResponse(VllmEngine):
    """vLLM cannot empty its prefix cache while a request holds a block of it, which shows whether one does."""

    async def wake(self):
        await super().wake()
        long, short = (Request(np.array([2, 3], np.int32), 0, n, Sampling(), ignores_stops=True) for n in (190, 1))
        self.submit({-1: long, -2: short})
        first = await self.collect()
        await self.pause()  # so that it cannot simply end
        before = await self._llm.reset_prefix_cache()
        self.abort({-1})
        aborted = await self.collect()
        print(f"ended {list(first)}, free {before}; aborted {aborted}, free {await self._llm.reset_prefix_cache()}")
        await super().wake()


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


class LosesAWorkerInATransfer(VllmEngine):
    """In the second step's refit, whose first buckets the policy has begun to send."""

    async def receive(self, round_):
        if self._version == 1 and self._is_the_first_time():
            await asyncio.sleep(0.2)
            for process in self._victims():
                process.kill()
        await super().receive(round_)

    def _victims(self):
        return psutil.Process().children()

    def _is_the_first_time(self):
        marker = Path("/proc/self/fd/1").resolve().parents[2] / "has struck"  # in the log folder, for every launch
        return not marker.exists() and not marker.touch()


class KillsThePolicyInATransfer(LosesAWorkerInATransfer):
    def _victims(self):
        return writers_of("policy-rank-0.log", psutil.Process().parent().children())  # of this run's own Ray


class CountsItsBytes(VllmEngine):
    """It is healthy, and logs what a worker is sent in the first refit, on average."""

    async def connect(self, connections):
        deliveries = (own.deliveries[WeightSet.MODEL] for own in connections.values())
        entries = (entry for table, own in deliveries for bucket in own.buckets(table) for entry in bucket.entries)
        print(f"{sum(entry.nbytes for entry in entries) / len(connections)} bytes a worker", flush=True)
        await super().connect(connections)


class WithBrokenWorkers(VllmEngine):
    workers: str

    def __init__(self, spec, rank):
        def arguments(*given):
            own = engine_arguments(*given)
            own.worker_extension_cls = f"{__name__}.{self.workers}"
            return own

        with patch("nemo_rl.generation.vllm.engine.engine_arguments", arguments):
            super().__init__(spec, rank)


class AdaptsNoQueries(WithBrokenWorkers):
    """Its workers take the tensors and apply none, as a model class that multiplies by the matrix itself would."""

    workers = "Forgetful"


class KeepsALayer(WithBrokenWorkers):
    """From the second refit on, its workers load layer 1's first values again."""

    workers = "Stale"


class SwapsExperts(WithBrokenWorkers):
    """From the second refit on, its workers exchange experts 0 and 1 of the first layer that has experts."""

    workers = "Swapping"


class MisplacesExperts(WithBrokenWorkers):
    """Its workers exchange experts 0 and 1 of every layer from the start."""

    workers = "Misplacing"


class Misplacing(RefitExtension):
    def refit_destination(self, engine):
        model = self.get_model()
        load = model.load_weights

        def swapped(name):
            return re.sub(r"(?<=\.experts\.)[01](?=\.)", lambda number: str(1 - int(number[0])), name)

        model.load_weights = lambda tensors: load([(swapped(name), tensor) for name, tensor in tensors])
        return super().refit_destination(engine)


class Stale(RefitExtension):
    def refit_destination(self, engine):
        transfer, first = self.weight_transfer_engine, {}
        load = transfer._load
        transfer._load = lambda tensors: load(with_first_values(tensors, first))
        return super().refit_destination(engine)


class Swapping(RefitExtension):
    def refit_destination(self, engine):
        transfer, layers = self.weight_transfer_engine, {}  # of the tensors of those experts that have come before
        load = transfer._load

        def swapped(name):
            if not (match := re.fullmatch(r"(.*\.layers\.(\d+)\..*\.experts\.)([01])(\..*)", name)):
                return name
            is_swapped = name in layers and layers[name] == min(layers.values())
            layers[name] = int(match[2])
            return f"{match[1]}{1 - int(match[3])}{match[4]}" if is_swapped else name

        transfer._load = lambda tensors: load([(swapped(name), tensor) for name, tensor in tensors])
        return super().refit_destination(engine)


class Forgetful(RefitExtension):
    def refit_destination(self, engine):
        for name, module in self.get_model().named_modules():
            if name.endswith(".q_b_proj"):
                module.forward = module.base_layer.forward
        return super().refit_destination(engine)


class Records(Recording, VllmEngine):
    pass


class GetsHalfAFile(WithBrokenWorkers):
    workers = "Truncating"


class Truncating(RefitExtension):
    def refit_begin(self, weight_set):
        self.refits = getattr(self, "refits", 0) + 1
        if self.refits == 3:
            read = np.fromfile
            np.fromfile = lambda path, dtype: read(path, dtype)[:-2]
        super().refit_begin(weight_set)
