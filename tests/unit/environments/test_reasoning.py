"""Only the final answer counts, however a model marks its reasoning."""

from types import SimpleNamespace

import numpy as np
import pytest

from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.environments import Attempt, toy
from nemo_rl.environments.math import dapo_math_verify, hf_math_verify
from nemo_rl.generation.engine import EngineSpec
from tests.support.rollouts import episodes

REWARDS = {
    hf_math_verify: r"\boxed{18}",
    dapo_math_verify: "Answer: 18",
    toy.last_integer: "18",
    lambda attempt: sum(toy.exact_answer(attempt).values()): "18",
    lambda attempt: toy.ask_for_the_secret(attempt).reward: "1",
}
MARKS = [("<think>", "</think>\n\n"), ("<|channel|>analysis<|message|>", "assistant<|channel|>final<|message|>")]


@pytest.mark.parametrize(("start", "end"), MARKS)
@pytest.mark.parametrize(("reward", "right"), REWARDS.items())
def test_every_shipped_reward_reads_the_final_answer_alone(reward, right, start, end):
    responses = [f"{start}No, 7{end}{right}", f"{start}{right}\n{end}I give up.", f"{start}{right}"]
    gold, history = "1" if right == "1" else "18", [{"role": "tool", "content": "1"}]
    assert [reward(Attempt([], own, "stop", gold, {}, history)) for own in responses] == [1, 0, 0]


@pytest.mark.parametrize(
    ("ending", "opening", "unclosed"),
    [("<think>", "<think>", 0), ("<think>\n", "<think>\n", 0), ("<think></think>", "", 1)],
)
def test_reasoning_that_the_template_opens_must_be_closed(ending, opening, unclosed):
    said = iter(["Perhaps 18", "7?</think>18"])
    template = "{{ messages[0].content }}{{ " + repr(ending) + " }}"
    env = {"reward": "nemo_rl.environments.toy.last_integer"}
    own, _ = episodes(lambda _: next(said), ["Use <think>. "] * 2, env, gold="18", template=template)
    assert [trajectory.reward for trajectory in own] == [unclosed, 1] and own[0].text == f"{opening}Perhaps 18"


@pytest.mark.parametrize(
    ("sampled", "answer"),
    [
        ("<|channel|>analysis<|message|>7<|end|><|start|>assistant<|channel|>final<|message|>18<eos>", "18"),
        ("<|channel|>analysis<|message|>final 18", ""),
        ("<think>7</think>18<eos>", "18"),
    ],
)
def test_an_engine_keeps_the_special_tokens_that_mark_reasoning(sampled, answer):
    hf = Tokenizer(TokenizerConfig(name="bytes"), None).hf
    hf.add_tokens(["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<think>", "</think>"], special_tokens=True)
    text = EngineSpec.text_of(SimpleNamespace(tokenizer=hf), np.array(hf.encode(sampled)))
    assert Attempt([], text, "stop", None, {}).answer == answer and text == sampled.removesuffix("<eos>")


def test_an_engine_keeps_the_marks_of_calls_and_hides_the_end_of_another_familys_turn():
    hf = Tokenizer(TokenizerConfig(name="bytes"), None).hf
    hf.add_tokens(["<|end|>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokens = np.array(hf.encode("<tool_call>f</tool_call><|end|>"))
    assert EngineSpec.text_of(SimpleNamespace(tokenizer=hf), tokens) == "<tool_call>f</tool_call>"
