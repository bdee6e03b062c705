"""What fills the slots of Megatron's GPTModel. Between layers a tensor is [rows, hidden], sharded by rows."""

from nemo_rl.policy.compat.imports import import_megatron

import_megatron()
