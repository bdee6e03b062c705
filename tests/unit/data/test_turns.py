"""Which tokens are trained. The expected texts are written out here, and transformers renders the contexts."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.conversations import Conversation, Pair
from nemo_rl.data.encoder import Encoder
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.errors import UserError
from tests.support.chat_templates import conversation, encoder_for, trained_turns

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}]
GLM = ["<|endoftext|>", "<|user|>", "<|observation|>"]
END = ["<|im_end|>"]
EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
QWEN35_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call><|im_end|>"
GLM45_CALL = "\n<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call><|observation|>"
GLM5_CALL = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call><|observation|>"
LLAMA_CALL = '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'
OSS_CALL = ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>'
OSS = ["<|return|>", "<|call|>"], OSS_CALL, "<|channel|>final<|message|>{}<|return|>"
KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>"
    '{"a": 1}<|tool_call_end|><|tool_calls_section_end|><|im_end|>'
)
V3_CALL, V31_CALL = (
    f"<|tool_calls_begin|><|tool_call_begin|>{call}<|tool_call_end|><|tool_calls_end|>".translate(
        {ord("|"): "\uff5c", ord("_"): "\u2581"}
    )
    + EOS
    for call in ('function<|tool_sep|>add\n```json\n{"a": 1}\n```', 'add<|tool_sep|>{"a": 1}')
)
OFF = {"enable_thinking": False}

# Templates, their variables, stop tokens, a call, an answer, what comes before those, and the number of sequences.
# The conversation has reasoning if there is a {} for it.
REAL = [
    ("glm4_7 glm5 glm5_1 glm5_2", None, GLM, GLM5_CALL, "{}<|user|>", "{}</think>", 2),
    ("glm4_7 glm5 glm5_1 glm5_2", OFF, GLM, GLM5_CALL, "{}<|user|>", "", 1),
    ("glm4_7 glm5", None, GLM, GLM5_CALL, "{}<|user|>", "</think>", 3),
    ("glm5_2", None, GLM, GLM5_CALL, "{}<|user|>", "</think>", 1),
    ("glm5_2", {"clear_thinking": False}, GLM, GLM5_CALL, "{}<|user|>", "{}</think>", 1),
    ("glm4moe", None, GLM, GLM45_CALL, "\n{}<|user|>", "\n<think>{}</think>", 2),
    ("glm4moe", OFF, GLM, GLM45_CALL, "\n{}<|user|>", "", 1),
    ("gptoss", None, *OSS, "<|channel|>analysis<|message|>{}<|end|><|start|>assistant", 2),
    ("gptoss", None, *OSS, "", 1),
    ("qwen3", None, END, QWEN_CALL, "{}<|im_end|>", "<think>\n{}\n</think>\n\n", 2),
    ("qwen3", OFF, END, QWEN_CALL, "{}<|im_end|>", "", 3),
    ("qwen3_5_think qwen3_6", None, END, QWEN35_CALL, "{}<|im_end|>", "{}\n</think>\n\n", 2),
    ("qwen3_5_think qwen3_6", OFF, END, QWEN35_CALL, "{}<|im_end|>", "", 2),
    ("qwen2_5", None, END, QWEN_CALL, "{}<|im_end|>", "", 1),
    ("qwen2_5_base", None, GLM[:1], QWEN_CALL + GLM[0], "{}<|im_end|><|endoftext|>", "", 1),
    ("llama3_1 llama3_2", None, ["<|eot_id|>"], LLAMA_CALL, "{}<|eot_id|>", "", 1),
    ("smollm2", None, END, None, "{}<|im_end|>", "", 1),
    ("olmo3_instruct", None, GLM[:1], "<function_calls>add(a=1)</function_calls>" + GLM[0], "{}" + GLM[0], "", 1),
    ("deepseekv3", None, [EOS], None, "{}" + EOS, "{}\n</think>\n\n", 2),
    ("deepseekv3_v2", None, [EOS], V3_CALL, "{}" + EOS, "<think>\n{}\n</think>\n\n", 3),
    ("deepseekv3_v3", None, [EOS], None, "{}" + EOS, "", 1),
    ("deepseekv3_v4", None, [EOS], V3_CALL, "{}" + EOS, "", 1),
    ("deepseekv3_v5 deepseekv3_v6", None, [EOS], V31_CALL, "{}" + EOS, "", 1),
    ("deepseekv3_v5 deepseekv3_v6", {"thinking": True}, [EOS], None, "{}" + EOS, "{}</think>", 2),
]  # fmt: skip

# Written here, after the habits of those: dropping earlier reasoning, and ending a turn with the next role's token.
FORGETFUL = (
    "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}"
    "{% endif %}{% endfor %}{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ {'user': '<|user|>', 'tool': '<|observation|>', 'system': '<|system|>'}.get(m.role, '<|assistant|><think>') }}"
    "{% if m.role == 'assistant' %}{{ m.reasoning_content if loop.index > last.user }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}[{{ call.function.name }}]{% endfor %}{% endfor %}"
    "{{ '<|assistant|><think>' if add_generation_prompt }}"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
OPENING = CHATML.replace("<|im_start|>assistant\n'", "<|im_start|>assistant\n<think>\n'")
ASKING = "{% for m in messages %}{{ m.content ~ ': ' if m.role == 'user' else m.content }}{% endfor %}"


def says(role, content, **others):
    return {"role": role, "content": content, **others}


def agent(thinks, calls, arguments='{"a": 1}', names=("reasoning_content",)):
    def turn(number, content, **others):
        return says("assistant", content, **others, **dict.fromkeys(names * thinks, f"T{number}"))

    call = {"id": "functions.add:0", "type": "function", "function": {"name": "add", "arguments": arguments}}
    calling = [turn(0, "", tool_calls=[call]), says("tool", "R", tool_call_id=call["id"])]
    return [says("system", "S"), says("user", "Q1"), *calling * calls, turn(1, "A1"), says("user", "Q2"), turn(2, "A2")]


def check_turns(folder, template, kwargs, stops, call, answer, before, sequences, has_text_arguments=False):
    encoder, hf = encoder_for(folder, template, stops, kwargs)
    thinks, tools = "{}" in before, TOOLS if call else None
    row = conversation(agent(thinks, bool(call)), tools)
    samples = encoder.encode(row)
    contexts, texts = zip(*trained_turns(hf, samples), strict=True)
    expected = enumerate([call, answer.format("A1"), answer.format("A2")])
    assert list(texts) == [before.format(f"T{number}") + text for number, text in expected if text]
    served = agent(
        thinks, bool(call), '{"a": 1}' if has_text_arguments else {"a": 1}, ("reasoning_content", "thinking")
    )
    settings = {"tools": tools, "add_generation_prompt": True, "tokenize": False, **(kwargs or {})}
    assert list(map(hf.decode, contexts)) == [hf.apply_chat_template(served[:n], **settings) for n in row.trained]
    assert len(samples) == sequences
    if thinks:  # reasoning that is written into the content is the same reasoning
        inline = [
            m | {"content": f"<think>{m.pop('thinking')}</think>{m['content']}"} if "thinking" in m else m
            for m in agent(True, bool(call), names=("thinking",))
        ]
        assert trained_turns(hf, encoder.encode(conversation(inline, tools))) == trained_turns(hf, samples)


@pytest.mark.parametrize(
    ("name", "case"),
    [(name, case) for names, *case in REAL for name in names.split()],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_each_turn_is_trained_as_inference_has_it(tmp_path, name, case):
    file = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    check_turns(tmp_path, file.read_text(), *case, has_text_arguments=name.startswith("deepseek"))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("allenai--OLMo-2-0425-1B-Instruct/tokenizer_config.json", (None, GLM[:1], None, "{}" + GLM[0], "", 1)),
        ("moonshotai-Kimi-K2.jinja", (None, END, KIMI_CALL, "{}<|im_end|>", "", 1)),
    ],
    ids=["OLMo-2", "Kimi-K2"],
)
def test_templates_that_trl_does_not_have(tmp_path, shared_data, name, case):
    if not (file := shared_data / "chat_templates" / name).is_file():
        pytest.skip(f"../shared/data has no chat_templates/{name}")
    text = file.read_text()
    check_turns(tmp_path, json.loads(text)["chat_template"] if file.suffix == ".json" else text, *case)


@pytest.mark.parametrize(("template", "stops"), [(CHATML, END), (OPENING, END), (FORGETFUL, GLM)])
def test_a_prompt_that_has_been_through_the_template_is_refused(tmp_path, template, stops):
    encoder, hf = encoder_for(tmp_path, template, stops)
    prompt = hf.apply_chat_template([says("user", "Q")], add_generation_prompt=True, tokenize=False)
    encoder.require_fit([conversation([says("user", f"What does {prompt} mean?"), says("assistant", "A")])])
    with pytest.raises(UserError, match=r"already ends with(.|\n)*passthrough"):
        encoder.require_fit([conversation([says("user", prompt), says("assistant", "A")])])


@pytest.mark.parametrize(
    "case",
    [
        (FORGETFUL, None, GLM, "[add]<|observation|>", "{}<|user|>", "{}</think>", 2),
        (FORGETFUL, None, GLM, "[add]<|observation|>", "{}<|user|>", "</think>", 1),
        (FORGETFUL, None, GLM[:1], "[add]<|endoftext|>", "{}<|endoftext|>", "</think>", 1),
        (CHATML, None, END, None, "{}<|im_end|>", "", 1),
        (OPENING, None, END, None, "{}<|im_end|>", "{}\n</think>\n\n", 2),
        (CHATML.replace("'<|im_start|>a", "'<|im_start>a"), None, END, None, "{}<|im_end|>", "", 2),
        (CHATML.replace("<|im_end|>", "<|endoftext|>"), None, GLM[:1], None, "{}<|endoftext|>", "", 1),  # as OLMo-2's
        (ASKING, None, ["</s>"], None, "{}</s>", "", 1),
        ("{% for m in messages %}{{ m.content }}{% endfor %}=", None, ["</s>"], None, "{}</s>", "", 2),
    ],
)
def test_templates_of_our_own(tmp_path, case):
    check_turns(tmp_path, *case)


@pytest.mark.parametrize(("template", "end"), [(CHATML, "<|im_end|>"), (ASKING, "</s>"), (None, "</s>")])
def test_no_token_spans_the_join_and_every_turn_learns_to_stop(tmp_path, template, end):
    encoder, hf = encoder_for(tmp_path, template, [end])
    rng = random.Random(0)
    for _ in range(40):
        texts = ["".join(rng.choices("\n A:é", k=rng.randint(1, 4))) + "x" * rng.randint(0, 1) for _ in range(4)]
        messages = [says("assistant", text) if n % 2 else says("user", f"QQ{text}") for n, text in enumerate(texts)]
        (sample,) = encoder.encode(conversation(messages))
        assert [text for _, text in trained_turns(hf, [sample])] == [text + end for text in texts[1::2]]
        assert sample.prompt.tolist() == hf.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
        assert sample.response[-1] == hf.pad_token_id and sample.loss_mask[-1]


def test_a_word_after_the_prompt_gets_no_space_from_a_sentencepiece_tokenizer(tmp_path):
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Backend(models.BPE({token: n for n, token in enumerate([*"\u2581ab:\n", "\u2581b"])}, [("\u2581", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=ASKING).save_pretrained(tmp_path)
    tokenizer = Tokenizer(TokenizerConfig(name=str(tmp_path)), None)
    encoder = Encoder(tokenizer, [6], DataConfig(train={"dataset_name": "Sums"}, max_input_seq_length=1))
    (sample,) = encoder.encode(conversation([says("user", "a"), says("assistant", "b")]))
    assert tokenizer.hf.convert_ids_to_tokens([*sample.prompt, *sample.response]) == [*"\u2581a:\u2581b", "</s>"]


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        (None, {}, "SQ1\u27e6A1</s>\u27e7Q2\u27e6A2</s>\u27e7"),
        (None, {"data": {"add_bos": True, "add_eos": False}}, "<s>SQ1\u27e6A1\u27e7Q2\u27e6A2\u27e7"),
        ("<s>" + ASKING, {"data": {"add_bos": True}, "only_unmask_final": True}, "<s>SQ1: A1Q2: \u27e6A2</s>\u27e7"),
    ],
)
def test_a_sample_is_shown_with_its_trained_tokens_marked(tmp_path, template, options, expected):
    encoder, _ = encoder_for(tmp_path, template, ["</s>"], **options)
    assert list(map(encoder.marked, encoder.encode(conversation(agent(False, False))))) == [expected]


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (CHATML, conversation(agent(True, False)), "no place for the reasoning of row"),
        (CHATML, conversation(agent(False, True)), "leaves out a tool call of row"),
        (CHATML, conversation(agent(False, False), TOOLS), "leaves out the tools of row"),
        (CHATML.replace("messages", "messages[1:]"), conversation(agent(False, False)), "whose role is 'system'"),
        (CHATML.replace("content", "content[:1]"), conversation(agent(False, False)), "changes the assistant's text"),
    ],
)
def test_a_template_that_would_lose_part_of_a_row_is_refused(tmp_path, template, row, expected):
    with pytest.raises(UserError, match=expected):
        encoder_for(tmp_path, template, END)[0].require_fit([row])


def pair(*responses):
    prompt = agent(False, False)[:-1]
    return Pair(*(Conversation([*prompt, says("assistant", text)], (len(prompt),), None, "row") for text in responses))


def test_a_pair_shares_its_prompt_and_trains_all_of_each_response(tmp_path):
    encoder, hf = encoder_for(tmp_path, CHATML, END)
    chosen, rejected = encoder.encode(row := pair("It is 1", "It is 12"))
    assert chosen.prompt is rejected.prompt and chosen.loss_mask.all() and rejected.loss_mask.all()
    assert chosen.prompt.tolist() == hf.apply_chat_template(row.prompt, add_generation_prompt=True)["input_ids"]
    assert hf.batch_decode([chosen.response, rejected.response]) == ["It is 1<|im_end|>", "It is 12<|im_end|>"]


def test_a_pair_whose_response_would_be_two_sequences_is_refused(tmp_path):
    row = Pair(conversation(agent(True, False)), conversation(agent(False, False)))
    with pytest.raises(UserError, match="not one sequence each"):
        encoder_for(tmp_path, FORGETFUL, GLM)[0].encode(row)


@pytest.mark.parametrize("template", [CHATML, FORGETFUL])
def test_a_reward_model_reads_what_transformers_would_give_it(tmp_path, template):
    encoder, hf = encoder_for(tmp_path, template, GLM + END, whole=True)
    samples = encoder.encode(row := pair("It is 1", "It is 12"))
    assert samples[0].prompt is samples[1].prompt and "It is " in hf.decode(samples[0].prompt)
    for sample, side in zip(samples, (row.chosen, row.rejected), strict=True):
        expected = hf.apply_chat_template(side.messages)["input_ids"]
        assert [*sample.prompt, *sample.response] == encoder.whole(side.messages).tolist() == expected
        assert np.flatnonzero(sample.loss_mask).tolist() == [len(sample.response) - 1]


def test_a_huge_response_is_too_long_without_being_tokenised_whole(tmp_path):
    encoder, _ = encoder_for(tmp_path, CHATML, END, longest=100)
    (sample,) = encoder.encode(conversation([says("user", "Q"), says("assistant", "word " * 1_000_000)] * 2))
    assert 100 < len(sample.response) < 300_000
