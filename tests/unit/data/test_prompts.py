import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, processors
from transformers import PreTrainedTokenizerFast

from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.examples import Example
from nemo_rl.data.prompts import PromptStream
from nemo_rl.data.tokenizer import MAX_WHOLE_CHARACTERS, Tokenizer
from nemo_rl.errors import UserError


def example(text):
    return Example([{"role": "user", "content": text}], None, {}, text, "math")


def stream(texts, max_length=9, **options):
    return PromptStream(list(map(example, texts)), lambda e: np.zeros(len(e.place), np.int32), max_length, **options)


@pytest.mark.parametrize(("rows", "step"), [(2, 7), (5, 4), (8, 4), (1, 1)])
def test_every_epoch_has_every_row_once_and_epochs_end(rows, step):
    prompts, draws = stream(map(str, range(rows)), epochs=5, shuffle_seed=1), []
    while prompts.remaining:
        draws.append([prompt.example.place for prompt in prompts.take(step)])
    assert all(len(draw) == step for draw in draws[:-1])
    epochs = np.concatenate(draws).reshape(5, rows)
    assert all(sorted(epoch) == list(map(str, range(rows))) for epoch in epochs)
    assert rows < 5 or len({tuple(epoch) for epoch in epochs}) > 1


def test_the_order_follows_the_seed():
    orders = [[p.example.place for p in stream("abcdefgh", shuffle_seed=seed).take(8)] for seed in (1, 1, 2, None)]
    assert orders[0] == orders[1] != orders[2] and orders[3] == list("abcdefgh")


def test_a_prompt_longer_than_the_context_is_dropped_with_a_count(caplog):
    prompts = stream(["long", "a", "longer", "b"], max_length=3)
    assert [prompt.example.place for prompt in prompts.take(2)] == ["a", "b"]
    assert prompts.dropped == 2 and "Dropped 2 prompts" in caplog.text
    with pytest.raises(UserError, match="Every prompt is longer"):
        stream(["long"], max_length=3)


def test_a_tokenizer_and_a_template_that_both_add_bos_give_one(tmp_path):
    backend = Backend(models.BPE({"<s>": 0, "a": 1}, []))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    template = "{{ bos_token }}{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template).save_pretrained(tmp_path)
    tokenizer = Tokenizer(TokenizerConfig(name=str(tmp_path)), 2)
    assert tokenizer.hf.encode("a") == [0, 1] and tokenizer.encode(example("aa")).tolist() == [0, 1, 1]


def test_truncation_and_padding_in_a_tokenizers_file_do_not_apply(tmp_path):
    backend = Backend(models.BPE({"<s>": 0, "a": 1}, []))
    backend.enable_truncation(3)
    backend.enable_padding(length=3)
    template = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(tmp_path)
    tokenizer = Tokenizer(TokenizerConfig(name=str(tmp_path)), None)
    assert [tokenizer.encode(example("a" * count)).tolist() for count in (1, 5)] == [[1], [1] * 5]


def test_a_prompt_reaches_the_model_unchanged_with_the_templates_variables():
    template, text = "{{ messages[0].content }}{% if think %}!{% endif %}", "{x} {{y}} ${HOME} \u2028 é"
    tokenizer = Tokenizer(
        TokenizerConfig(name="bytes", chat_template=template, chat_template_kwargs={"think": True}), 300
    )
    assert tokenizer.size == 300 and tokenizer.hf.decode(tokenizer.encode(example(text))) == text + "!"


@pytest.mark.parametrize(
    ("settings", "vocabulary", "expected"),
    [
        ({"chat_template_kwargs": {"thinkng": True}}, 300, "never uses thinkng"),
        ({"chat_template": "{{ messages[0].content"}, 300, "failed on row"),
        ({"chat_template": "{{ messages[0].nope }}"}, 300, "as nothing"),
        ({}, 8, "the model only 8"),
        ({"name": "examples/models/glm5.2-mini"}, 300, "no tokenizer files"),
    ],
)
def test_a_tokenizer_that_cannot_work_is_refused(settings, vocabulary, expected):
    with pytest.raises(UserError, match=expected):
        Tokenizer(TokenizerConfig(**{"name": "bytes"} | settings), vocabulary).encode(example("row"))


def test_the_stream_ends_with_its_last_prompt_that_fits_and_stays_ended():
    prompts = stream(["a", "long"], max_length=3)
    assert len(prompts.take(1)) == 1 and prompts.remaining == 0
    prompts.position = 2
    assert prompts.remaining == 0 and prompts.take(1) == []


def test_a_checkpoint_beyond_the_end_of_the_data_does_not_pass_for_finished():
    with pytest.raises(UserError, match=r"max_num_epochs\n.*drawn 9 prompts.*\n.*Set it to 5 or more"):
        stream(["a", "b"], max_length=3).position = 9


def test_a_huge_prompt_is_dropped_without_being_tokenised_whole():
    tokenizer = Tokenizer(TokenizerConfig(name="bytes"), 300, longest_prompt=100)
    huge = Example([{"role": "user", "content": "word " * 4_200_000}], None, {}, "row", "math")
    assert 100 < len(tokenizer.encode(huge)) <= MAX_WHOLE_CHARACTERS


def test_a_row_whose_text_fails_the_template_is_named_and_ends_no_run(caplog):
    template = "{{ raise_exception('no') if 'bad' in messages[0].content else messages[0].content }}"
    tokenizer = Tokenizer(TokenizerConfig(name="bytes", chat_template=template), 300)
    prompts = PromptStream(list(map(example, ["a", "bad", "b"])), tokenizer.encode, 9)
    assert [own.example.place for _ in "12" for own in prompts.take(1)] == ["a", "b"]
    assert prompts.dropped == 1 and "failed on bad" in caplog.text
