"""What every engine offers. Neither shares model code with the trainer, so comparing them means something."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nemo_rl.checkpointing.fp8 import quantise
from nemo_rl.config.schema.generation import GenerationConfig
from nemo_rl.distributed.host import Worker
from nemo_rl.models.lora import Lora
from nemo_rl.models.model import Model
from nemo_rl.models.table import module_of
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Floats, Tokens
from nemo_rl.refit.cargo import Cargo
from nemo_rl.refit.receiver import Connection
from nemo_rl.refit.routes import Destination
from nemo_rl.refit.verification import Acknowledgement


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
    returns_routes: bool = False

    def text_of(self, tokens: Tokens) -> str:
        """The engines decode, as one driver would take seconds for a step's tokens."""
        return str(self.tokenizer.decode(tokens.tolist(), skip_special_tokens=True))


@dataclass(frozen=True)
class Seat:
    """A process's place in its replica, which is `lockstep` engines of `nodes` processes each."""

    name: str
    engine: int = 0
    lockstep: int = 1
    node: int = 0
    nodes: int = 1
    leader: str = "127.0.0.1"  # the address of the replica's first process
    ports: tuple[int, ...] = ()  # free there


@dataclass(frozen=True)
class Probe:
    logprobs: Floats  # of each token but the first, at temperature 1
    cached_tokens: int  # that a prefix cache served


class Engine(Worker, ABC):
    """It starts with dummy weights, so the first refit has to be complete."""

    @abstractmethod
    async def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Many calls may be in flight."""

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
        """Gives the device's memory to the trainer, and discards the weights, unless they are a frozen base."""

    @abstractmethod
    async def destinations(self) -> list[Destination]: ...

    @abstractmethod
    async def connect(self, connections: dict[str, Connection]) -> None: ...

    @abstractmethod
    async def begin_refit(self, cargo: Cargo) -> None: ...

    @abstractmethod
    async def receive(self, round_: int) -> None: ...

    @abstractmethod
    async def finish_refit(self, version: int) -> Acknowledgement: ...

    @abstractmethod
    async def wake(self) -> None:
        """After a refit, once the trainer has made room: takes the memory for a cache, and starts it empty."""
