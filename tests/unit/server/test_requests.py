"""Requests as the SDK encodes them, which would mislead or crash a worker if they got that far."""

import numpy as np
import pytest
from tinker import types
from tinker.proto.request_conv import forward_backward_request_to_proto

from nemo_rl.config.schema.peft import PeftConfig
from nemo_rl.generation.limits import STOP_STRINGS, STOP_TOKENS, TEMPERATURE
from nemo_rl.models.hf_config import HfConfig
from nemo_rl.models.model import describe, read_model
from nemo_rl.models.targets import choose_targets
from nemo_rl.server.errors import ApiError
from nemo_rl.server.sampling_requests import read_sampling_request
from nemo_rl.server.served_model import TARGET_FLAGS, ServedModel, targets_of
from nemo_rl.server.training_requests import check_optimizer, read_adam, read_forward_request
from tests.support.models import FAMILIES
from tests.support.recipes import lora, tiny

GOOD = {"target_tokens": [2, 3], "weights": [1.0, 1.0]}
RL = {"target_tokens": [2, 3], "logprobs": [0.0, 0.0], "advantages": [1.0, 1.0]}


@pytest.fixture(scope="module")
def served():
    return ServedModel("tiny", "tiny", read_model(tiny(*lora(dim=4)).policy), 6)


@pytest.mark.parametrize(
    ("tokens", "inputs", "loss", "settings", "message"),
    [
        ([], GOOD, "cross_entropy", None, "has 0 tokens"),
        ([1] * 7, GOOD, "cross_entropy", None, "has 7 tokens"),
        ([1, -1], GOOD, "cross_entropy", None, "outside 0 to 7"),
        ([1, 2], GOOD | {"target_tokens": [2, -100]}, "cross_entropy", None, "target_tokens has a token outside"),
        ([1, 2], GOOD | {"target_tokens": np.array([2.5, 3])}, "cross_entropy", None, "not integers"),
        ([1, 2], GOOD | {"target_tokens": [[2], [3]]}, "cross_entropy", None, "the form of"),
        ([1, 2], GOOD | {"weights": [1.0]}, "cross_entropy", None, "has 1 values"),
        ([1, 2], GOOD | {"weights": [1.0, np.nan]}, "cross_entropy", None, "not finite"),
        ([1, 2], GOOD | RL, "ppo", None, "takes exactly"),
        ([1, 2], RL, "importance_sampling", {"clip_low_threshold": 0.8}, "does not take"),
        ([1, 2], RL, "ppo", {"clip_high_threshold": 0.2}, "bounds on the ratio"),
        ([1, 2], RL, "ppo", {"clip_high_threshold": "1.2"}, "bounds on the ratio"),
    ],
)
def test_a_wrong_forward_request_is_refused(served, tokens, inputs, loss, settings, message):
    data = [types.Datum(types.ModelInput.from_ints(tokens), inputs)]
    own = types.ForwardBackwardInput(data=data, loss_fn=loss, loss_fn_config=settings)
    request = types.ForwardBackwardRequest(forward_backward_input=own, model_id="run", seq_id=1)
    with pytest.raises(ApiError, match=message):
        read_forward_request(forward_backward_request_to_proto(request), served)


def sampling_request(served, prompt=(1, 2), params=None, **fields):
    prompt, params = types.ModelInput.from_ints(list(prompt)), types.SamplingParams(**params or {})
    return read_sampling_request(types.SampleRequest(prompt=prompt, sampling_params=params, **fields), served)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": [1] * 6}, "Leave room"),
        ({"prompt": [10**30]}, "outside 0 to 7"),
        ({"num_samples": 1025}, "num_samples"),
        ({"topk_prompt_logprobs": 2}, "does not implement topk_prompt_logprobs"),
        ({"prompt_logprobs": True, "prompt_logprobs_last_n": 2}, "prompt_logprobs_last_n"),
        *(
            ({"params": {name: value}}, name)
            for name, value in [("max_tokens", 5), ("temperature", 1e-9), ("top_p", 0), ("top_k", 0), ("stop", [8])]
        ),
        ({"params": {"stop": ""}}, "empty"),
        ({"params": {"stop": list("abcde")}}, "at most 4 strings"),
        ({"params": {"temperature": 2.1}}, "0.01 to 2"),
    ],
)
def test_a_wrong_sampling_request_is_refused(served, fields, message):
    with pytest.raises(ApiError, match=message):
        sampling_request(served, **fields)


@pytest.mark.vllm
def test_vllm_takes_a_request_at_the_limits():
    from vllm import SamplingParams

    strings, tokens = list(map(str, range(STOP_STRINGS))), list(range(STOP_TOKENS))
    taken = SamplingParams(temperature=TEMPERATURE, stop=strings, stop_token_ids=tokens)
    assert (taken.temperature, taken.stop, taken.stop_token_ids) == (TEMPERATURE, strings, tokens)


def test_seeds_repeat_only_when_one_is_given_and_a_stop_string_stays_whole(served):
    def seeds(seed):
        return [request.seed for request in sampling_request(served, params={"seed": seed}, num_samples=2).requests]

    assert seeds(0) == seeds(0) and len({*seeds(0), *seeds(1), *seeds(-1), *seeds(None), *seeds(None)}) == 10
    assert sampling_request(served, params={"stop": "ab"}).requests[0].stop_strings == ("ab",)


def test_an_adapter_or_optimizer_that_the_server_lacks_is_refused(served):
    attention = served.adapter(types.LoraConfig(rank=2, train_mlp=False, train_unembed=False))
    assert (
        attention.targets == {name for name in served.lora.targets if ".self_attn." in name} and attention.scale == 16
    )
    larger = read_model(tiny(*lora(dim=4, target_modules="[lm_head]")).policy).lora
    for attempt, message in [
        (lambda: served.adapter(types.LoraConfig(rank=2)), "Pass train_unembed=False"),
        (lambda: served.check_fits(larger), "all of its targets"),
        (lambda: served.check_name("other"), "base_model='tiny'"),
        (lambda: read_adam(types.AdamParams(eps=0)), "eps is 0"),
        (lambda: read_adam(types.DimuonParams(learning_rate=1)), "other than AdamW"),
        (lambda: check_optimizer(types.DimuonOptimizerConfig()), "other than AdamW"),
    ]:
        with pytest.raises(ApiError, match=message):
            attempt()


@pytest.mark.parametrize("family", ["glm5.2", "qwen3.5-moe", "gpt-oss"])
def test_the_sdks_flags_reach_every_target(family):
    model = describe(HfConfig(FAMILIES[family], {}), "vllm", {})
    everything = choose_targets(PeftConfig(target_modules=("all-linear", "lm_head")), model.served_outline)
    assert frozenset().union(*(targets_of(everything, flag) for flag in TARGET_FLAGS)) == everything.targets
