"""The layers inside Megatron's GPTModel. Between layers a tensor is [tokens, hidden], sequence-parallel."""
