from nemo_rl.data.packing import pack_sequences


def pack(samples, packing, ranks):
    """The micro-batches of each data-parallel rank."""
    return [shard.micro_batches() for shard in pack_sequences(samples, packing, ranks)]
