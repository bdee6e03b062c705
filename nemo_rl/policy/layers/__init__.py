"""What fills the slots of Megatron's GPTModel. Between layers a tensor is [rows, hidden], sharded by rows."""
