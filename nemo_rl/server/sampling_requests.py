"""`sample` and `compute_logprobs`: from the SDK's messages to what the engines take, and back."""

import asyncio
from dataclasses import dataclass
from typing import Any

import numpy as np
from tinker import types
from tinker.proto import tinker_public_pb2 as wire

from nemo_rl.generation.group import Affinity, Engines
from nemo_rl.generation.limits import STOP_CHARACTERS, STOP_STRINGS, STOP_TOKENS, TEMPERATURE
from nemo_rl.records.sampling import Request, Sampling
from nemo_rl.server import limits
from nemo_rl.server.errors import ApiError, unsupported
from nemo_rl.server.served_model import ServedModel

_UNSUPPORTED = """
topk_prompt_logprobs topk_sample_logprobs target_prompt_logprobs prompt_alt_tokens_k record_stability_info
base_model model_path
"""  # the last two are settled when the sampling client is made
_REASONS = {"stop": wire.STOP_REASON_STOP, "length": wire.STOP_REASON_LENGTH}


@dataclass(frozen=True)
class SamplingRequest:
    requests: list[Request]  # one for each response
    scored: int | None  # how many of the prompt's last tokens get a log-probability

    async def run(self, engines: Engines) -> bytes:
        affinity, response = Affinity(), wire.SampleResponse()
        for done in await asyncio.gather(*(engines.generate(request, affinity) for request in self.requests)):
            reason = _REASONS[done.finish_reason]
            response.sequences.add(stop_reason=reason, tokens=done.tokens.tobytes(), logprobs=done.logprobs.tobytes())
        if self.scored is not None:
            prompt = self.requests[0].prompt
            logprobs = np.full(len(prompt), np.nan, np.float32)  # the SDK reads NaN as None
            if self.scored:
                logprobs[-self.scored :] = (await engines.score(prompt))[-self.scored :]
            response.prompt_logprobs = logprobs.tobytes()
        return bytes(response.SerializeToString())


def read_sampling_request(request: types.SampleRequest, served: ServedModel) -> SamplingRequest:
    if used := next((name for name in _UNSUPPORTED.split() if getattr(request, name)), None):
        raise unsupported(f"{used} in a request for samples")
    if not all(isinstance(chunk, types.EncodedTextChunk) for chunk in request.prompt.chunks):
        raise unsupported("inputs other than text")
    if not 1 <= request.num_samples <= limits.SAMPLES_AT_ONCE:
        raise ApiError(f"num_samples is {request.num_samples}.", f"Ask for 1 to {limits.SAMPLES_AT_ONCE}.")
    prompt, params = served.tokens(request.prompt.to_ints(), "The prompt"), request.sampling_params
    room = served.context - len(prompt)
    if not 1 <= (length := room if params.max_tokens is None else params.max_tokens) <= room:
        remedy = f"Leave room for 1 new token, as compute_logprobs must too, within {served.context} in all."
        raise ApiError(f"The prompt has {len(prompt)} tokens, and max_tokens is {params.max_tokens}.", remedy)
    seeds = np.random.SeedSequence(params.seed and params.seed % 2**64).generate_state(request.num_samples)
    sampling, stops = _sampling(params, served), _stops(params.stop, served)
    requests = [Request(prompt, seed, length, sampling, **stops) for seed in seeds.tolist()]
    return SamplingRequest(requests, _scored(request))


def _sampling(params: types.SamplingParams, served: ServedModel) -> Sampling:
    if not (params.temperature == 0 or 0.01 <= params.temperature <= TEMPERATURE):
        remedy = f"Use 0.01 to {TEMPERATURE}, or 0 to be greedy."
        raise ApiError(f"temperature is {params.temperature:g}.", remedy)
    if not 1e-6 <= params.top_p <= 1:
        raise ApiError(f"top_p is {params.top_p:g}.", "Use a value from 1e-6 to 1.")
    if params.top_k < 1 and params.top_k != -1:
        raise ApiError(f"top_k is {params.top_k}.", "Use 1 or more, or -1 for no limit.")
    cuts = 1 <= params.top_k < served.model.architecture.vocab_size
    return Sampling(params.temperature, params.top_p, params.top_k if cuts else None)


def _stops(stop: Any, served: ServedModel) -> dict[str, Any]:
    if stop is None:
        return {}
    if not (stops := (stop,) if isinstance(stop, str) else tuple(stop)):
        return {"ignores_stops": True}
    if len(stops) > (STOP_TOKENS if isinstance(stops[0], int) else STOP_STRINGS):
        remedy = f"Give at most {STOP_STRINGS} strings, or {STOP_TOKENS} tokens."
        raise ApiError(f"stop has {len(stops)} entries.", remedy)
    if isinstance(stops[0], int):
        return {"stop_tokens": tuple(served.tokens(stops, "stop").tolist()), "stop_strings": ()}
    if not all(1 <= len(string) <= STOP_CHARACTERS for string in stops):
        raise ApiError("A stop string is empty, or too long.", f"Give each 1 to {STOP_CHARACTERS} characters.")
    return {"stop_strings": stops}


def _scored(request: types.SampleRequest) -> int | None:
    last, most = request.prompt_logprobs_last_n, request.prompt.length - 1
    if last is None:
        return most if request.prompt_logprobs else None
    if not (request.prompt_logprobs and 1 <= last <= most):
        raise ApiError(f"prompt_logprobs_last_n is {last}.", f"Ask for prompt log-probabilities, and for 1 to {most}.")
    return last
