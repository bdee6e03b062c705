"""A vLLM scheduler that buffers a response's tokens until it ends.

vLLM's core would send each token to its front end, as three arrays, in time that it needs for feeding the GPU.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists, SamplingMaskLists
from vllm.v1.request import Request


@dataclass
class _Unsent:
    tokens: list[int] = field(default_factory=list)
    logprobs: bytearray = field(default_factory=bytearray)  # copied, since a view would keep a step's pinned memory
    routed_experts: list[np.ndarray] = field(default_factory=list)
    kept_tokens: bytearray = field(default_factory=bytearray)
    kept_ends: list[int] = field(default_factory=list)  # of each sampled token's set among them

    def add(self, output: EngineCoreOutput) -> None:
        self.tokens += output.new_token_ids
        if output.new_logprobs is not None:
            self.logprobs += output.new_logprobs.logprobs[:, 0].tobytes()
        if output.routed_experts is not None:
            self.routed_experts.append(output.routed_experts)
        if (mask := output.new_sampling_mask) is not None:
            start = self.kept_ends[-1] if self.kept_ends else 0
            self.kept_ends += [start + len(mask.token_ids)] if mask.offsets is None else list(start + mask.offsets[1:])
            self.kept_tokens += mask.token_ids.astype(np.int32, copy=False).tobytes()

    def put_into(self, last: EngineCoreOutput) -> EngineCoreOutput:
        logprobs, unread_ranks = np.frombuffer(self.logprobs, np.float32), np.ones(len(self.tokens), np.int64)
        last.new_token_ids = self.tokens
        last.new_logprobs = LogprobsLists(np.array(self.tokens)[:, None], logprobs[:, None], unread_ranks)
        last.routed_experts = np.concatenate(self.routed_experts) if self.routed_experts else None
        if self.kept_ends:
            kept_tokens = np.frombuffer(self.kept_tokens, np.int32)
            last.new_sampling_mask = SamplingMaskLists(kept_tokens, np.array([0, *self.kept_ends]))
        return last


class _BufferingScheduler(Scheduler):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._unsent: dict[str, _Unsent] = {}

    def update_from_output(self, *step: Any) -> dict[int, EngineCoreOutputs]:
        by_client = super().update_from_output(*step)
        for batch in by_client.values():
            batch.outputs = [output for output in map(self._to_send, batch.outputs) if output is not None]
        return {client: b for client, b in by_client.items() if b.outputs or b.finished_requests or b.scheduler_stats}

    def finish_requests(self, *arguments: Any, **options: Any) -> list[Request]:
        """Drops the buffered tokens of requests that were aborted or that failed."""
        requests = super().finish_requests(*arguments, **options)
        for request in requests:
            self._unsent.pop(request.request_id, None)
        return requests

    def _to_send(self, output: EngineCoreOutput) -> EngineCoreOutput | None:
        """A response's first output goes as it is, with what vLLM says about the prompt."""
        if (unsent := self._unsent.get(output.request_id)) is None:
            if not output.finished and _can_buffer(self.requests[output.request_id]):
                self._unsent[output.request_id] = _Unsent()
            return output
        unsent.add(output)
        return self._unsent.pop(output.request_id).put_into(output) if output.finished else None


class _AsyncBufferingScheduler(_BufferingScheduler, AsyncScheduler):
    pass


def _can_buffer(request: Request) -> bool:
    """A request with stop strings cannot be buffered, since the front end looks for them."""
    asked = request.sampling_params
    return bool(asked and asked.output_kind is RequestOutputKind.FINAL_ONLY and asked.logprobs == 0 and not asked.stop)


def scheduler(**arguments: Any) -> Scheduler:
    """vLLM's `scheduler_cls`. It is a function because vLLM decides late whether it schedules asynchronously."""
    is_async = arguments["vllm_config"].scheduler_config.async_scheduling
    return (_AsyncBufferingScheduler if is_async else _BufferingScheduler)(**arguments)
