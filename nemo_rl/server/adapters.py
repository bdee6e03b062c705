"""A training client's adapter, and what its requests do. They run one by one, in order of arrival."""

import asyncio
import contextlib
import math
import shutil
import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from nemo_rl.checkpointing.peft import write_adapter
from nemo_rl.checkpointing.tensors import RankFile, StoredTensors, write_index
from nemo_rl.policy.lora.pool_worker import AdamSettings, PooledAdapter
from nemo_rl.records.sampling import Sampling
from nemo_rl.server import limits
from nemo_rl.server.checkpoints import EXTERNAL, STATE, AdapterCheckpoints, AdapterRecord, Address, SavedAdapter
from nemo_rl.server.errors import ApiError
from nemo_rl.server.futures import Result, Work
from nemo_rl.server.samplers import ClientSampler
from nemo_rl.server.scheduler import DeviceScheduler, SamplerWeights
from nemo_rl.server.served_model import ServedModel
from nemo_rl.server.tasks import Tasks
from nemo_rl.server.training_requests import ForwardRequest, forward_response

_EXPORTING = threading.Lock()  # an export is in memory whole, so there is one at a time


@dataclass(frozen=True)
class SharedState:
    served: ServedModel
    scheduler: DeviceScheduler
    checkpoints: AdapterCheckpoints
    tasks: Tasks


@dataclass(frozen=True)
class SaveRequest:
    address: Address
    ttl_seconds: int | None = None
    user_metadata: dict[str, str] | None = None
    overwrites: bool = False

    def __post_init__(self) -> None:
        if self.ttl_seconds is not None and self.ttl_seconds not in limits.TTL_SECONDS:
            raise ApiError(f"ttl_seconds is {self.ttl_seconds}.", "Use from an hour to 10 years, or None to keep it.")
        if len(str(self.user_metadata)) > limits.LABEL_CHARACTERS:
            raise ApiError("user_metadata is too large.", f"Keep it within {limits.LABEL_CHARACTERS} characters.")


class ClientAdapter:
    def __init__(self, owner: str, pooled: PooledAdapter, shared: SharedState) -> None:
        self.pooled = pooled
        self._owner = owner
        self._shared = shared
        self._in_order = asyncio.Lock()
        self._last_number = -1
        self._exists = self.has_failed = False
        self._updates = self._datums = 0  # optimizer steps so far, and datums in the accumulated gradient
        self._snapshots: dict[ClientSampler, PooledAdapter] = {}

    def queued(self, number: int, work: Work) -> Work:
        """The SDK sends a request once the one before it is accepted or refused, so numbers rise, with gaps."""
        if number <= self._last_number:
            cause = f"Request {number} of {self.pooled.name} comes after request {self._last_number}."
            raise ApiError(cause, "It was not applied now. Send requests in their order.")
        self._last_number = number

        async def run() -> Result:
            async with self._in_order:
                if number and not self._exists:
                    raise ApiError(f"{self.pooled.name} could not be made.", "Create another training client.")
                try:
                    return await work()
                finally:
                    self.has_failed = not self._exists

        return run

    async def create(self, seed: int) -> Result:
        async with self._shared.scheduler.for_training(self._owner) as pool:
            await pool.create(self.pooled, seed)
        self._exists = True
        return {"type": "create_model", "model_id": self.pooled.name}

    async def load(self, saved: SavedAdapter, with_optimizer: bool) -> Result:
        async with self._shared.scheduler.for_training(self._owner) as pool:
            await pool.read(self.pooled, saved.folder, with_optimizer)
        self._exists, self._updates = True, saved.record.updates * with_optimizer
        return {"type": "load_weights", "model_id": self.pooled.name, "path": saved.address.path}

    async def forward(self, request: ForwardRequest) -> Result:
        async with self._shared.scheduler.for_training(self._owner) as pool:
            await pool.install(self.pooled)
            if not request.has_backward:
                logprobs = await pool.policy.forward(request.samples, Sampling())
                return forward_response(logprobs, request.loss_of(logprobs))
            result = await pool.policy.forward_backward(request.samples, Sampling(), request.loss)
            loss = request.loss_of(logprobs := [result.logprobs[index] for index in range(len(request.samples))])
            if not (math.isfinite(loss) and await pool.keep_gradient(self.pooled)):
                cause = f"This request's gradient is not finite (its loss is {loss:g}), and was left out."
                raise ApiError(cause, "Look for extreme weights, advantages or log-probabilities.")
        self._datums += len(request.samples)
        return forward_response(logprobs, loss)

    async def step(self, adam: AdamSettings) -> Result:
        if not self._datums:  # Adam's momentum would move the weights all the same
            raise ApiError("There is no gradient to apply.", "A forward_backward must succeed before each optim_step.")
        async with self._shared.scheduler.for_training(self._owner) as pool:
            norm = await pool.update(self.pooled, adam, self._updates)
        datums, self._datums = self._datums, 0
        if not math.isfinite(norm):
            raise ApiError("The sum of the gradients is not finite, and was discarded.", "Scale the loss down.")
        self._updates += 1
        return {"metrics": {"grad_norm": norm, "updates": self._updates, "datums": datums}}

    async def save(self, request: SaveRequest) -> Result:
        shared, now = self._shared, time.time()
        expires = request.ttl_seconds and now + request.ttl_seconds
        record = AdapterRecord(shared.served.name, self.pooled.lora, self._updates, now, expires, request.user_metadata)
        try:
            async with contextlib.AsyncExitStack() as cleanup:
                draft = await asyncio.to_thread(shared.checkpoints.draft, request.address, request.overwrites)
                cleanup.push_async_callback(lambda: asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True))
                async with shared.scheduler.for_training(self._owner) as pool:
                    blocks = await pool.write(self.pooled, draft, with_optimizer=request.address.kind == STATE)
                await asyncio.to_thread(self._finish_save, draft, blocks, request.address, record)
        except (OSError, SafetensorError) as error:
            raise ApiError(f"The server's disk failed: {error}.", "Tell its operator, and save again.") from None
        return {"path": request.address.path}

    async def snapshot(self, name: str) -> ClientSampler:
        """A sampler of the weights as they are now. At the limit, the least recently used snapshot is dropped."""
        copy = PooledAdapter(name, self.pooled.lora, is_trained=False)
        async with self._shared.scheduler.for_training(self._owner) as pool:
            await pool.copy(copy, self.pooled)
        if len(self._snapshots) == limits.SNAPSHOTS:
            oldest = min(self._snapshots, key=lambda sampler: sampler.last_used)
            oldest.retire(self._snapshots.pop(oldest))
        weights = SamplerWeights(name, partial(pool.install, copy))
        sampler = ClientSampler(self._owner, self._shared.scheduler, self._shared.tasks, weights)
        self._snapshots[sampler] = copy
        return sampler

    async def close(self) -> None:
        """Frees the adapter and its snapshots, after the requests that were accepted."""
        async with self._in_order:
            for sampler, snapshot in self._snapshots.items():
                sampler.retire(snapshot)
            await self._shared.scheduler.pool.drop(self.pooled)

    def _finish_save(self, draft: Path, blocks: list[RankFile], address: Address, record: AdapterRecord) -> None:
        write_index(draft, blocks)
        if address.kind == EXTERNAL:
            stored, files = StoredTensors(draft), list(draft.iterdir())
            model = replace(self._shared.served.model, lora=record.lora)
            with _EXPORTING:
                write_adapter(draft, model, lambda factor: stored.read(factor.name), record.base_model)
            for file in files:
                file.unlink()
        self._shared.checkpoints.commit(draft, address, record)
