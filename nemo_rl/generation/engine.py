"""The engine interface. No engine shares model code with the trainer, so comparing the two means something."""

import asyncio
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.config.schema.asynchrony import Asynchrony
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.generation import EngineOffload, GenerationConfig
from nemo_rl.models.lora import Lora
from nemo_rl.models.model import Model
from nemo_rl.models.quantised import Quantisation
from nemo_rl.planning.vllm_limits import VllmLimits
from nemo_rl.records.reasoning import response_text
from nemo_rl.records.replay import ReplayKind
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Floats, Tokens
from nemo_rl.refit.target import WeightTarget


@dataclass(frozen=True)
class LoadSpec:
    """How an engine loads the tensors that a refit sends."""

    lora: Lora | None = None
    quantisation: Quantisation | None = None  # the matrices that arrive as values and scales


@dataclass(frozen=True)
class EngineSpec:
    config: GenerationConfig
    model: Model
    precision: str
    on_gpus: bool
    batch_size: int
    stop_tokens: tuple[int, ...]
    tokenizer: Any
    loading: LoadSpec = LoadSpec()
    replay_kinds: tuple[ReplayKind, ...] = ()  # the choices that a completion records
    max_kept_tokens: int = 0  # a larger kept set is recorded as empty
    asynchrony: Asynchrony = Asynchrony()  # noqa: RUF009
    may_stop_at_strings: bool = False  # the recipe or an environment has stop strings
    is_deterministic: bool = False
    cluster: ClusterConfig = ClusterConfig()  # noqa: RUF009
    limits: VllmLimits | None = None  # None: vLLM's defaults
    offload: EngineOffload | None = None
    draft_folder: Path | None = None  # of an EAGLE draft

    def stop_strings(self, request: Request) -> tuple[str, ...]:
        strings = self.config.stop_strings if request.stop_strings is None else request.stop_strings
        return () if request.ignores_stops else strings or ()

    def end_tokens(self, request: Request) -> tuple[int, ...]:
        tokens = self.stop_tokens if request.stop_tokens is None else request.stop_tokens
        return () if request.ignores_stops else tokens

    def text_of(self, tokens: Tokens) -> str:
        """The engines detokenise, since the driver alone would take seconds for a step's tokens."""
        return response_text(self.tokenizer, tokens)


@dataclass(frozen=True)
class EngineRank:
    """A process's position in its replica, which is `data_parallel_size` engines of `nodes` processes each."""

    name: str
    engine: int = 0
    data_parallel_size: int = 1
    node: int = 0
    nodes: int = 1
    leader: str = "127.0.0.1"  # the address of the replica's first process
    ports: tuple[int, ...] = ()  # free ports at that address


@dataclass(frozen=True)
class Probe:
    logprobs: Floats  # one for each token but the first, at temperature 1
    cached_tokens: int  # how many the prefix cache served


class Engine(WeightTarget):
    """An inference engine. It starts with dummy weights, so the first refit has to be complete."""

    def __init__(self) -> None:
        self._submitted: dict[asyncio.Task[Completion], int] = {}
        self._finished: asyncio.Queue[asyncio.Task[Completion]] = asyncio.Queue()
        self._aborted: set[asyncio.Task[Completion]] = set()

    def submit(self, requests: dict[int, Request]) -> None:
        """Starts requests, given by id. They come in batches, as a call costs the driver more than a response does."""
        for request_id, request in requests.items():
            self._submitted[task := asyncio.create_task(self.generate(request))] = request_id
            task.add_done_callback(self._finished.put_nowait)

    def abort(self, request_ids: set[int]) -> None:
        for task, request_id in self._submitted.items():
            if request_id in request_ids and task.cancel():
                self._aborted.add(task)

    async def collect(self) -> dict[int, Completion | None]:
        """Waits until a request has finished, and returns all that have, by id. An aborted one has None."""
        tasks = [await self._finished.get()]
        tasks += [self._finished.get_nowait() for _ in range(self._finished.qsize())]
        finished = {self._submitted.pop(task): None if task in self._aborted else task.result() for task in tasks}
        self._aborted.difference_update(tasks)
        return finished

    @abstractmethod
    async def generate(self, request: Request) -> Completion:
        """Samples one response. Many calls may be in flight."""

    @abstractmethod
    async def pause(self) -> None:
        """Suspends the responses in flight until `wake`."""

    @abstractmethod
    async def probe(self, tokens: Tokens) -> Probe: ...

    @abstractmethod
    async def cache_block(self) -> int:
        """The prefix cache's block size in tokens, or 0 without a cache."""

    async def draft_counts(self) -> tuple[int, int]:
        """How many draft tokens were accepted since the last call, and how many were proposed."""
        return 0, 0

    @abstractmethod
    async def sleep(self) -> None:
        """Frees the GPU memory that the spec's `offload` names. Weights are discarded, except a frozen base model."""

    @abstractmethod
    async def wake(self) -> None:
        """Resumes after a refit, once the trainer has made room. New requests get nothing from the old KV cache."""
