"""The embedded engine behind our engine interface."""

from itertools import chain

import torch
from torch import Tensor
from transformers.initialization import no_init_weights

from nemo_rl.checkpointing.fp8 import dequantise
from nemo_rl.distributed.determinism import make_deterministic
from nemo_rl.distributed.imports import hiding
from nemo_rl.distributed.offloading import Offloader
from nemo_rl.distributed.threads import in_thread
from nemo_rl.errors import RunError
from nemo_rl.generation.embedded.adapter import TransformersLora
from nemo_rl.generation.embedded.decoding import Decoder
from nemo_rl.generation.embedded.language_model import language_model
from nemo_rl.generation.embedded.queue import RequestQueue
from nemo_rl.generation.engine import Engine, EngineRank, EngineSpec, Probe
from nemo_rl.models.fp8 import SCALE
from nemo_rl.models.locations import in_transformers
from nemo_rl.models.lora import is_factor
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Tokens
from nemo_rl.refit.plan import Destination
from nemo_rl.refit.receiver import Connection, NamedTensors, Receiver
from nemo_rl.refit.transports import device_identity
from nemo_rl.refit.verification import Acknowledgement
from nemo_rl.refit.weight_sets import WeightSet


class EmbeddedEngine(Engine):
    def __init__(self, spec: EngineSpec, rank: EngineRank) -> None:
        super().__init__()
        if spec.is_deterministic:
            make_deterministic()
        self._spec = spec
        self._name = rank.name
        self._version = -1
        self._device = torch.device("cuda", 0) if spec.on_gpus else torch.device("cpu")
        # transformers 5.17 would give CPU tensors to flash-linear-attention's GPU kernels.
        with self._device, no_init_weights(), hiding([] if spec.on_gpus else ["fla"]):
            self._model = language_model(spec.model, getattr(torch, spec.precision))
        self._model.eval().requires_grad_(False)
        self._tensors = dict(chain(self._model.named_parameters(), self._model.named_buffers()))
        self._locations = {w.name: in_transformers(w, spec.model.architecture) for w in spec.model.weights}
        self._factors: dict[str, Tensor] = {}  # received in the current refit
        self._scales: dict[str, Tensor] = {}  # of the FP8 matrices that are still to come
        lora = spec.loading.lora
        self._adapter = TransformersLora(self._model, lora, spec.model) if lora else None
        self._merged = {self._locations[w.name].name for w in spec.model.weights if lora and lora.merges(w)}
        self._offloaders = self._new_offloaders()
        self._decoder = Decoder(self._model, spec)
        self._queues = {is_urgent: RequestQueue(self._decoder) for is_urgent in (False, True)}
        self._poison()

    async def generate(self, request: Request) -> Completion:
        return await self._queues[request.is_urgent].complete(request)

    async def pause(self) -> None:
        self._decoder.running.clear()

    async def probe(self, tokens: Tokens) -> Probe:
        return Probe(self._decoder.score(tokens), cached_tokens=0)

    async def cache_block(self) -> int:
        return 0  # each batch starts from an empty cache

    async def sleep(self) -> None:
        if self._device.type == "cuda" and self._spec.offload != "nothing":
            for offloader in self._offloaders:
                offloader.offload(self._spec.offload == "everything")
            torch.cuda.empty_cache()

    async def destinations(self) -> list[Destination]:
        return [Destination(self._name, device_identity(self._device))]

    async def connect(self, connections: dict[str, Connection]) -> None:
        self._receiver = Receiver(self._name, connections[self._name], self._device)

    async def begin_refit(self, weight_set: WeightSet) -> None:
        for offloader in self._offloaders:
            offloader.reload()
        if weight_set is WeightSet.MODEL:  # the host's copy of the base model is out of date
            self._offloaders = self._new_offloaders()
        if weight_set is WeightSet.MODEL and self._device.type == "cuda":
            self._poison()
        self._receiver.begin(weight_set, self._tensors.items())

    async def receive(self, round_: int) -> None:
        await in_thread(self._receiver.receive, round_, self._load)

    async def finish_refit(self, version: int) -> Acknowledgement:
        self._version = version
        if self._adapter:
            self._adapter.replace(self._factors)
            self._factors = {}
        receipt = self._receiver.receipt(self._tensors.items(), self._adapter.tensors() if self._adapter else ())
        return Acknowledgement(self._name, self._version, [receipt])

    async def wake(self) -> None:
        self._decoder.version = self._version
        self._decoder.running.set()

    def _new_offloaders(self) -> list[Offloader]:
        """Under LoRA the frozen base goes to the host once, and only the merged weights go at each sleep."""
        if not self._adapter:
            return [Offloader(self._model.parameters(), discards=True)]
        frozen = (tensor for name, tensor in self._model.named_parameters() if name not in self._merged)
        return [Offloader(frozen, constant=True), Offloader(self._tensors[name] for name in self._merged)]

    def _poison(self) -> None:
        """Fresh memory may still hold the previous weights, and would hide a tensor that a refit missed."""
        for parameter in self._model.parameters():
            parameter.fill_(torch.nan)

    def _load(self, tensors: NamedTensors) -> None:
        for name, tensor in tensors:
            if is_factor(name) or name.endswith(SCALE):
                (self._factors if is_factor(name) else self._scales)[name] = tensor.clone()
                continue
            if tensor.dtype == torch.float8_e4m3fn:
                tensor = dequantise(tensor, self._scales.pop(name + SCALE))
            location = self._locations[name]
            target = self._tensors[location.name][location.index]
            target = target.T if location.transposed else target
            if target.shape != tensor.shape:
                raise RunError(f"{name} arrived as {tuple(tensor.shape)}, and the model has {tuple(target.shape)}.")
            target.copy_(tensor)
