"""Everything that an offline run reads before a worker starts."""

import logging
import math
from dataclasses import dataclass

from nemo_rl.config import Config
from nemo_rl.data.conversations import OfflineRow
from nemo_rl.data.encoder import Encoder
from nemo_rl.data.offline import OfflineSplits, load_rows
from nemo_rl.data.offline_stream import Encoded, RowStream, validation_rows
from nemo_rl.data.stop_tokens import default_stop_tokens
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.models.model import Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoding:
    tokenizer: Tokenizer
    stop_tokens: tuple[int, ...]
    encoder: Encoder
    settings: str  # what decides a row's tokens, and whether they are too many


@dataclass(frozen=True)
class OfflineInputs:
    encoding: Encoding
    stream: RowStream
    validation: list[Encoded]
    dropped_validation: list[OfflineRow]

    def steps_left(self, config: Config) -> int:
        """At most, since dropped rows use the data up sooner."""
        return math.ceil(self.stream.remaining / config.policy.train_global_batch_size)


def longest_row(config: Config) -> int:
    return min(config.data.max_input_seq_length, config.policy.max_total_sequence_length)


def encoder_for(config: Config, model: Model | None, splits: OfflineSplits) -> Encoding:
    """Refuses a chat template that fails on some kind of row, or leaves a part of it out."""
    vocab_size = model.architecture.vocab_size if model else None
    tokenizer = Tokenizer(config.policy.tokenizer, vocab_size, longest_prompt=longest_row(config), needs_template=False)
    stop_tokens = default_stop_tokens(model, tokenizer)
    only_final = bool(config.sft and config.sft.only_unmask_final)
    encoder = Encoder(tokenizer, stop_tokens, config.data, only_final, whole=config.rm is not None)
    encoder.require_fit(splits.one_of_each_form())
    data, template = config.data, tokenizer.hf.chat_template
    settings = config.policy.tokenizer, template, stop_tokens, data.add_bos, data.add_eos, longest_row(config)
    return Encoding(tokenizer, stop_tokens, encoder, repr(settings))


def read_offline_inputs(config: Config, model: Model) -> OfflineInputs:
    loop, splits = config.offline, load_rows(config)
    assert loop
    for warning in splits.warnings():
        logger.warning("%s", warning.cause)

    encoding = encoder_for(config, model, splits)
    encode, longest, seed = encoding.encoder.encode, longest_row(config), loop.seed if config.data.shuffle else None
    epochs_key = f"{config.algorithm}.max_num_epochs"
    stream = RowStream(
        splits.train,
        lambda row, _: Encoded(row, encode(row)),
        longest,
        loop.max_num_epochs,
        seed,
        splits.mix,
        epochs_key,
    )
    validation, dropped = validation_rows(splits.validation, encode, longest, loop.max_val_rows)
    if (used := len(validation) + len(dropped)) < len(splits.validation):
        logger.info("Validation uses %d of %d rows (%s.val_batches).", used, len(splits.validation), config.algorithm)
    return OfflineInputs(encoding, stream, validation, dropped)
