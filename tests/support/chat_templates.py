"""Small tokenizers around chat templates, and the turns that a conversation's samples train."""

import re
from itertools import groupby

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.policy import TokenizerConfig
from nemo_rl.data.conversations import Conversation, read_messages
from nemo_rl.data.encoder import Encoder
from nemo_rl.data.tokenizer import Tokenizer

MERGES = [("Ċ", "Ċ"), ("Ġ", "A"), (":", "Ġ")]  # each can span the join of a prompt and a response


def encoder_for(folder, template, stops, kwargs=None, longest=None, data=None, **options):
    """The first of `stops` is the EOS token, and the pad token too."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Backend(models.BPE({token: index for index, token in enumerate(vocabulary)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*stops, *re.findall(r"<[|\uff5c][^<> ']+[|\uff5c]>", template or "")}))
    names = {"bos_token": "<s>", "eos_token": stops[0], "pad_token": stops[0]}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names).save_pretrained(folder)
    config = TokenizerConfig(name=str(folder), chat_template_kwargs=kwargs)
    tokenizer = Tokenizer(config, None, longest_prompt=longest, needs_template=False)
    data = DataConfig(train={"dataset_name": "Sums"}, max_input_seq_length=1, **data or {})
    return Encoder(tokenizer, tokenizer.hf.convert_tokens_to_ids(stops), data, **options), tokenizer.hf


def conversation(messages, tools=None):
    messages = read_messages(messages, "user", tools, "messages")
    return Conversation(
        messages, tuple(n for n, own in enumerate(messages) if own["role"] == "assistant"), tools, "row"
    )


def trained_turns(hf, samples):
    """Each run of trained tokens: the tokens before it, and the text that it teaches."""
    turns = []
    for sample in samples:
        labels = sample.response if sample.labels is None else sample.labels
        for is_trained, run in groupby(range(len(labels)), sample.loss_mask.__getitem__):
            if is_trained:
                run = list(run)
                assert (labels[run[:-1]] == sample.response[run[:-1]]).all()
                turns.append(([*sample.prompt.tolist(), *sample.response[: run[0]].tolist()], hf.decode(labels[run])))
    return turns
