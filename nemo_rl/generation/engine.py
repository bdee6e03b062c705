"""What every engine offers. Neither shares model code with the trainer, so comparing them means something."""

import asyncio
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from nemo_rl.checkpointing.fp8 import quantise
from nemo_rl.config.schema.asynchrony import Asynchrony
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import EngineOffload, GenerationConfig
from nemo_rl.models.lora import Lora
from nemo_rl.models.model import Model
from nemo_rl.models.table import module_of
from nemo_rl.planning.vllm_limits import VllmLimits
from nemo_rl.records.reasoning import response_text
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Floats, Tokens
from nemo_rl.refit.target import WeightTarget


@dataclass(frozen=True)
class Loading:
    """What an engine makes of the tensors that reach it."""

    lora: Lora | None = None
    fp8_modules: frozenset[str] = frozenset()
    powers_of_two: bool = False

    def in_fp8(self, name: str, tensor: Tensor) -> tuple[Tensor, Tensor] | None:
        """Its values and scales, if it is a matrix that the engine holds so."""
        is_quantised = tensor.dim() == 2 and module_of(name) in self.fp8_modules
        return quantise(tensor, self.powers_of_two) if is_quantised else None


@dataclass(frozen=True)
class EngineSpec:
    config: GenerationConfig
    model: Model
    precision: str
    on_gpus: bool
    batch_size: int
    stop_tokens: tuple[int, ...]
    tokenizer: Any
    loading: Loading = Loading()
    returns_routed_experts: bool = False
    asynchrony: Asynchrony = Asynchrony()  # noqa: RUF009
    may_stop_at_strings: bool = False  # by the recipe's wish, or an environment's
    is_deterministic: bool = False
    cluster: ClusterConfig = ClusterConfig()  # noqa: RUF009
    limits: VllmLimits | None = None  # None: vLLM's own
    offload: EngineOffload | None = None

    def stop_strings(self, request: Request) -> tuple[str, ...]:
        own = self.config.stop_strings if request.stop_strings is None else request.stop_strings
        return () if request.ignores_stops else own or ()

    def end_tokens(self, request: Request) -> tuple[int, ...]:
        own = self.stop_tokens if request.stop_tokens is None else request.stop_tokens
        return () if request.ignores_stops else own

    def text_of(self, tokens: Tokens) -> str:
        """The engines decode, as one driver would take seconds for a step's tokens."""
        return response_text(self.tokenizer, tokens)


@dataclass(frozen=True)
class EngineRank:
    """A process's place in its replica, which is `lockstep` engines of `nodes` processes each."""

    name: str
    engine: int = 0
    data_parallel_size: int = 1
    node: int = 0
    nodes: int = 1
    leader: str = "127.0.0.1"  # the address of the replica's first process
    ports: tuple[int, ...] = ()  # free there


@dataclass(frozen=True)
class Probe:
    logprobs: Floats  # of each token but the first, at temperature 1
    cached_tokens: int  # that a prefix cache served


class Engine(WeightTarget):
    """It starts with dummy weights, so the first refit has to be complete."""

    def __init__(self) -> None:
        self._tasks: dict[int, asyncio.Task[Completion]] = {}
        self._finished: asyncio.Queue[int] = asyncio.Queue()

    def submit(self, requests: dict[int, Request]) -> None:
        """By ticket. They come and go in parcels, since a message costs the driver more than a response does."""
        for ticket, request in requests.items():
            self._tasks[ticket] = asyncio.create_task(self.generate(request))
            self._tasks[ticket].add_done_callback(partial(lambda own, _: self._finished.put_nowait(own), ticket))

    async def collect(self) -> dict[int, Completion]:
        """What has finished, as soon as anything has."""
        tickets = [await self._finished.get()]
        tickets += [self._finished.get_nowait() for _ in range(self._finished.qsize())]
        return {ticket: self._tasks.pop(ticket).result() for ticket in tickets}

    @abstractmethod
    async def generate(self, request: Request) -> Completion:
        """Many calls may be in flight."""

    @abstractmethod
    async def pause(self) -> None:
        """Holds the responses in flight where they are, until `wake`."""

    @abstractmethod
    async def probe(self, tokens: Tokens) -> Probe: ...

    @abstractmethod
    async def cache_block(self) -> int:
        """The fewest tokens that a prefix cache would keep; 0 without one."""

    async def draft_counts(self) -> tuple[int, int]:
        """The drafted tokens that were accepted since the last call, and all of them."""
        return 0, 0

    @abstractmethod
    async def sleep(self) -> None:
        """Gives up what the spec's `offload` says. Weights are discarded, unless they are a frozen base."""

    @abstractmethod
    async def wake(self) -> None:
        """After a refit, once the trainer has made room. No new request gets anything from the old cache."""
