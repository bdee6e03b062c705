"""The tokens that end a response, in generation and in the turns that SFT and DPO train."""

from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.models.model import Model


def default_stop_tokens(model: Model | None, tokenizer: Tokenizer) -> tuple[int, ...]:
    ends = [*(model.end_tokens if model else ()), tokenizer.hf.eos_token_id]
    return tuple(token for token in dict.fromkeys(ends) if token is not None)
