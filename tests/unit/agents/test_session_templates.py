"""With every real template, a call's context is what transformers renders for the whole chat."""

import pytest

from nemo_rl.agents.chat import RefusedRequest
from nemo_rl.data.conversations import Conversation
from nemo_rl.data.dialects import Dialect
from nemo_rl.data.turns import Turns
from tests.support.sessions import TOOLS, Episode, echoed, results, says

OFF = {"enable_thinking": False}
# Templates, their variables, whether the model thinks, and the most calls in a turn.
FAMILIES = [
    ("glm4moe glm4_7 glm5 glm5_1 glm5_2 qwen3 qwen3_5_think qwen3_6", {}, True, 2),
    ("glm4moe glm5_2 qwen3 qwen3_6", OFF, False, 2),
    ("glm5_2", {"clear_thinking": False}, True, 2),
    ("qwen2_5 qwen3_coder kimi deepseekv3_v4 deepseekv3_v5 deepseekv3_v6", {}, False, 2),
    ("deepseekv3_v2", {}, True, 2),
    ("deepseekv3_v5 deepseekv3_v6", {"thinking": True}, True, 0),
    ("deepseekv3", {}, True, 0),
    ("gptoss", {}, True, 1),
    ("llama3_1 llama3_2", {}, False, 1),
    ("smollm2 olmo3_instruct deepseekv3_v3", {}, False, 0),
]
QUICK = {"glm5_2", "qwen3", "gptoss", "kimi", "deepseekv3_v4"}
CASES = [
    pytest.param(name, *rest, id=(label := "-".join([name, *rest[0]])), marks=[pytest.mark.slow] * (label not in QUICK))
    for names, *rest in FAMILIES
    for name in names.split()
]
OPENING = [says("system", "You may add and read."), says("user", "Q")]


def written(episode, history, message, tools):
    """What SFT would teach the model to write for the message."""
    turns = Turns(episode.template.tokenizer, sorted(episode.template.stop_tokens))
    (turn,) = turns.of(Conversation([*history, message], (len(history),), tools), [len(history)])
    return turn.text + episode.hf.decode([turn.end])


def reply(number, calls, thinks):
    """Its text, or its last argument, ends with `V{number}`."""
    made = [{"name": ("read", "add")[(number + n) % 2], "arguments": {"a": f"V{number}"}} for n in range(calls)]
    message = says("assistant", "" if calls else f"V{number}") | ({"reasoning_content": f"T{number}"} if thinks else {})
    return message | ({"tool_calls": [{"id": "x", "type": "function", "function": f} for f in made]} if calls else {})


def converse(episode, variables, thinks, most):
    """Yields each call's number and the whole rendering of its messages."""
    messages, tools, dialect = list(OPENING), TOOLS if most else [], Dialect(episode.template.tokenizer)
    for number, calls in enumerate([1, 2, 1, 0, 0, 2, 0, 0]):
        message = reply(number, min(calls, most), thinks)
        response = episode.ask(messages, written(episode, messages, message, tools), tools=tools)
        assert (response.content.strip(), len(response.tool_calls)) == (message["content"], min(calls, most))
        settings = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False} | variables
        yield number, episode.hf.apply_chat_template(dialect.adapted(messages), **settings)
        messages.append(echoed(response))
        messages += results(messages[-1]) if response.tool_calls else [says("user", f"Q{number}")]


@pytest.mark.parametrize(("name", "variables", "thinks", "most"), CASES)
def test_new_messages_are_rendered_as_in_the_whole_chat_and_the_rest_is_kept(name, variables, thinks, most):
    episode = Episode(name, variables)
    for number, whole in converse(episode, variables, thinks, most):
        if not number:
            assert episode.context == whole
            continue
        assert episode.context.rpartition(f"V{number - 1}")[1:] == whole.rpartition(f"V{number - 1}")[1:]
        (before, completion), (request, _) = episode.served[-2:]
        kept = [*before.prompt, *completion.tokens[:-1]]
        assert request.prompt[: len(kept)].tolist() == kept
    reasons = [branch.reason for branch in episode.trajectory().branches]
    answers = {"gptoss": 3, "olmo3_instruct": 7}  # their history ends an answer with another token than they sample
    assert reasons == ["the template does not repeat the reply's stop token"] * answers.get(name, 0)


@pytest.mark.parametrize(("name", "variables", "thinks", "most"), CASES)
def test_following_the_template_gives_its_very_text(name, variables, thinks, most):
    episode = Episode(name, variables, keeps_reasoning=False)
    for _, whole in converse(episode, variables, thinks, most):
        assert episode.context == whole
    trajectory = episode.trajectory()
    assert trajectory.counts["calls"] == 8
    if name == "qwen3" and thinks:
        assert [branch.reason for branch in trajectory.branches] == ["the template rewrites earlier turns"] * 3


@pytest.mark.parametrize(("name", "variables", "thinks", "most"), [case for case in CASES if case.values[3]])
def test_a_forced_call_is_begun_for_the_model(name, variables, thinks, most):
    for choice, forced in (("required", None), ("function", "read")):
        episode = Episode(name, variables)
        call = written(episode, OPENING, reply(0, 1, False), TOOLS)
        prompt = episode.template.whole(OPENING, TOOLS, 10**6)

        def rest(request, episode=episode, call=call, prompt=prompt, forced=forced):
            opening = episode.hf.decode(request.prompt[len(prompt) :])
            assert opening and call.startswith(opening) and ("read" in opening) == bool(forced)
            return call[len(opening) :]

        response = episode.ask(OPENING, rest, tools=TOOLS, tool_choice=choice, forced_tool=forced)
        assert [(own.name, own.arguments) for own in response.tool_calls] == [("read", {"a": "V0"})]
        episode.ask([*OPENING, echoed(response), *results(echoed(response))], "x", tools=TOOLS)
        assert not episode.trajectory().branches


@pytest.mark.parametrize("name", ["qwen3", "glm5_2", "deepseekv3_v5", "llama3_1", "qwen3_6", "gptoss"])
def test_a_later_system_message_goes_where_the_template_puts_it_or_is_refused(name):
    episode = Episode(name)
    response = episode.ask(OPENING, written(episode, OPENING, reply(0, 0, False), []))
    messages = [*OPENING, echoed(response), says("system", "Hurry."), says("user", "Q1")]
    if name in ("qwen3_6", "gptoss"):  # one raises, and the other drops it
        with pytest.raises(RefusedRequest, match=r"(?i)system message"):
            episode.ask(messages, "x")
        return
    episode.ask(messages, "x")
    whole = episode.hf.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert episode.context.count("Hurry.") == 1 and episode.context.partition("V0")[2] == whole.partition("V0")[2]
    episode.trajectory()
