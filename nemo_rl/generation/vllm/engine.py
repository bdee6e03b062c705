"""vLLM's `AsyncLLM` behind our engine interface."""

import asyncio
import itertools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.logprobs import FlatLogprobs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from nemo_rl.distributed.actor import Worker
from nemo_rl.errors import RunError, WorkerLost
from nemo_rl.generation.engine import Engine, EngineRank, EngineSpec, Probe
from nemo_rl.generation.vllm.adapter import REQUEST
from nemo_rl.generation.vllm.arguments import adapted_modules, engine_arguments
from nemo_rl.generation.vllm.drafts import DraftCounter
from nemo_rl.generation.vllm.failures import VllmLog
from nemo_rl.generation.vllm.replay import replay_in
from nemo_rl.records.sampling import Completion, Request
from nemo_rl.records.trajectory import Floats, Tokens, Versions
from nemo_rl.refit.plan import Destination
from nemo_rl.refit.receiver import Connection
from nemo_rl.refit.verification import Acknowledgement
from nemo_rl.refit.weight_sets import WeightSet

_HEALTH_SECONDS = 1
_BEYOND_A_BLOCK = 48  # vLLM never takes a prompt's last token from its cache
_OFFLOAD_WEIGHTS, _DISCARD_WEIGHTS = 1, 2  # vLLM's sleep levels


class VllmEngine(Engine):
    def __init__(self, spec: EngineSpec, rank: EngineRank) -> None:
        super().__init__()
        self._spec = spec
        self._name = rank.name
        self._version = -1
        self._asleep = self._weights_asleep = self._paused = self._is_warm = False
        self._salt = 0  # changes the prefix cache's keys when running requests keep it from being reset
        self._destinations: list[Destination] = []
        self._request_ids = map(str, itertools.count())
        self._adapter = REQUEST if adapted_modules(spec.model) else None
        self._drafts = DraftCounter()
        self._draft_checksums: list[list[int]] = []  # of an EAGLE draft as it was loaded, by worker
        loggers = [lambda *args, **kwargs: self._drafts] if spec.config.speculation else None
        self._is_data_parallel = rank.data_parallel_size > 1
        self._log = VllmLog()
        with self._log.explaining_start_failure():
            self._llm = AsyncLLM.from_engine_args(engine_arguments(spec, rank), stat_loggers=loggers)
        # This is the front end's copy, by which it would refuse requests without a top-k. See `limit_in_worker`.
        self._llm.model_config.return_sampling_mask = False

    async def watch(self) -> None:
        """A call to a dead engine core never returns, so this watches for its death as well as for its silence."""
        heartbeats = asyncio.create_task(self._check_heartbeats())
        while not (self._llm.errored or heartbeats.done()):
            await asyncio.sleep(_HEALTH_SECONDS)
        heartbeats.cancel()
        raise self._death() if self._llm.errored else heartbeats.result()

    async def _check_heartbeats(self) -> WorkerLost:
        """The core answers between two steps, unless a worker is stuck in one. The first steps compile kernels."""
        limit = self._spec.cluster.heartbeat_timeout_s
        try:
            while True:
                await asyncio.sleep(_HEALTH_SECONDS)
                await asyncio.wait_for(self._llm.get_weight_version(), limit if self._is_warm else None)
        except TimeoutError:
            return WorkerLost(f"vLLM's engine process gave no answer within cluster.heartbeat_timeout_s = {limit:g}.")
        except EngineDeadError:
            return self._death()

    def _death(self) -> WorkerLost:
        return WorkerLost(f"vLLM's engine process died. {self._log.first_error()}".strip())

    @contextmanager
    def _explaining_death(self) -> Iterator[None]:
        try:
            yield
        except EngineDeadError:
            raise self._death() from None

    async def pause(self) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=self._spec.asynchrony.recomputes_cache)
        self._paused = True

    async def probe(self, tokens: Tokens) -> Probe:
        # Scoring a prompt bypasses the prefix cache, so a plain request shows what the cache holds.
        (plain, _), (scored, _) = await asyncio.gather(
            self._run(tokens[: await self.cache_block() + _BEYOND_A_BLOCK], "probe", is_urgent=True, max_tokens=1),
            self._run(tokens, "score", is_urgent=True, max_tokens=1, prompt_logprobs=0),
        )
        return Probe(_chosen(scored.prompt_logprobs, tokens[1:]), plain.num_cached_tokens or 0)

    async def cache_block(self) -> int:
        return int(self._llm.vllm_config.cache_config.block_size)

    async def draft_counts(self) -> tuple[int, int]:
        return self._drafts.take()

    async def sleep(self) -> None:
        await self.destinations()  # now, since it reads GPU memory that a sleeping engine has freed
        if self._asleep or self._spec.offload == "nothing":
            return
        if not self._draft_checksums:  # it may sleep before its first refit
            await self._check_draft()
        with self._explaining_death():
            if self._spec.offload == "cache":
                await self._llm.pause_generation(mode="keep")
                await self._llm.release_kv_cache_memory()
            else:
                await self._llm.sleep(_OFFLOAD_WEIGHTS if self._spec.loading.lora else _DISCARD_WEIGHTS)
        self._asleep, self._weights_asleep = True, self._spec.offload == "everything"

    async def destinations(self) -> list[Destination]:
        if not self._destinations:
            answers = await self._llm.collective_rpc("refit_destination", args=(self._name,))
            self._destinations = list(map(pickle.loads, answers))
        return self._destinations

    async def connect(self, connections: dict[str, Connection]) -> None:
        pickled = pickle.dumps((connections, self._spec.loading))
        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest({"pickled": pickled}))
        if "kept_sets" in self._spec.replay_kinds:
            await self._llm.collective_rpc("limit_kept_sets", args=(self._spec.max_kept_tokens,))

    async def begin_refit(self, weight_set: WeightSet) -> None:
        if self._weights_asleep:
            await self._llm.wake_up(["weights"])
            self._weights_asleep = False
        elif self._is_data_parallel and not (self._asleep or self._paused):
            await self.pause()  # idle data-parallel engines run dummy batches until they next synchronise
        await self._llm.collective_rpc("refit_begin", args=(weight_set.value,))
        start = self._llm.start_draft_weight_update if weight_set is WeightSet.DRAFT else self._llm.start_weight_update
        await start()

    async def receive(self, round_: int) -> None:
        await self._llm.update_weights(WeightTransferUpdateRequest({"index": round_}))

    async def finish_refit(self, version: int) -> Acknowledgement:
        await self._llm.finish_weight_update(str(version))
        self._version = int(await self._llm.get_weight_version())
        receipts = await self._llm.collective_rpc("refit_receipt")
        return Acknowledgement(self._name, self._version, list(map(pickle.loads, receipts)))

    async def wake(self) -> None:
        if self._asleep:
            await self._llm.wake_up()
            self._asleep = False
        await self._check_draft()
        if self._paused:
            self._salt += not self._spec.asynchrony.recomputes_cache
            await self._llm.resume_generation()
            self._paused = False
        elif not await self._llm.reset_prefix_cache():
            raise RunError("vLLM could not empty its prefix cache, which holds keys from the old weights.")

    async def _check_draft(self) -> None:
        """No refit sends an EAGLE draft, so it must stay as it was loaded."""
        if self._spec.draft_folder:
            found = await self._llm.collective_rpc("draft_checksums")
            self._draft_checksums = self._draft_checksums or found
            if found != self._draft_checksums:
                raise RunError("its EAGLE draft has changed in a sleep or a refit, and would only slow it down.")

    async def generate(self, request: Request) -> Completion:
        result, versions = await self._run(
            request.prompt,
            "rollout",
            request.is_urgent,
            seed=request.seed,
            max_tokens=request.max_new_tokens,
            temperature=request.sampling.temperature,
            top_p=request.sampling.top_p,
            top_k=request.sampling.top_k or 0,
            logprobs=0,
            ignore_eos=True,  # the stop tokens are the recipe's, and no others
            stop_token_ids=list(self._spec.end_tokens(request)),
            stop=list(self._spec.stop_strings(request)),
            skip_special_tokens=False,
        )
        self._is_warm = True
        output = result.outputs[0]
        if output.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended a request with '{output.finish_reason}'.")
        tokens = np.array(output.token_ids, np.int32)
        replay = replay_in(output, len(request.prompt), self._spec)
        logprobs = _chosen(output.logprobs, tokens)
        return Completion(tokens, logprobs, output.finish_reason, versions, replay, self._spec.text_of(tokens))

    async def _run(self, prompt: Tokens, use: str, is_urgent: bool, **settings: Any) -> tuple[Any, Versions]:
        """With in-flight refits, tokens are streamed, to learn which version of the weights sampled each."""
        asynchrony, versions = self._spec.asynchrony, list[int]()
        kind = RequestOutputKind.CUMULATIVE if asynchrony.in_flight else RequestOutputKind.FINAL_ONLY
        parameters = SamplingParams(
            output_kind=kind, detokenize=bool(settings.get("stop")), flat_logprobs=True, skip_clone=True, **settings
        )
        inputs = {"prompt_token_ids": prompt.tolist(), "cache_salt": f"{use} {self._salt}"}
        extras = {"lora_request": self._adapter, "priority": -(is_urgent and asynchrony.in_flight)}
        with self._explaining_death():
            async for result in self._llm.generate(inputs, parameters, next(self._request_ids), **extras):
                versions += [self._version] * (len(result.outputs[0].token_ids) - len(versions))
        return result, np.array(versions, np.int32)


class VllmFollower(Worker):
    """The workers of an engine on one of its further nodes. The engine's first node drives them."""

    def __init__(self, spec: EngineSpec, rank: EngineRank) -> None:
        with VllmLog().explaining_start_failure():
            config = engine_arguments(spec, rank).create_engine_config(headless=True)
            self._executor = MultiprocExecutor(config, monitor_workers=False)

    async def watch(self) -> None:
        await asyncio.to_thread(self._executor.start_worker_monitor, inline=True)
        raise WorkerLost("a vLLM worker process died.")


def _chosen(scores: FlatLogprobs, tokens: Tokens) -> Floats:
    if not np.array_equal(scores.token_ids[:], tokens):
        raise RunError("vLLM returned the log-probabilities of other tokens than the sequence has.")
    return np.array(scores.logprobs[:], np.float32)
