"""Saving and loading on a test's ranks, as a run's driver and workers do."""

import itertools
import pickle
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from nemo_rl.checkpointing.checkpoint import Progress
from nemo_rl.checkpointing.model_files import write_model_files
from nemo_rl.checkpointing.store import CheckpointStore
from nemo_rl.checkpointing.tensors import StoredTensors, write_index
from nemo_rl.config.schema.checkpointing import CheckpointingConfig
from nemo_rl.data.tokenizer import Tokenizer
from nemo_rl.policy.checkpoint import restore, start_save
from tests.support.training import Rank


def store_at(folder, **settings):
    return CheckpointStore(CheckpointingConfig(checkpoint_dir=str(folder), **{"keep_top_k": None} | settings))


def save(rank, store, step, meanwhile=lambda: None):
    drafts = [store.draft(step) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(drafts)
    (draft,), blocks = drafts, [None] * dist.get_world_size()
    saving, updates = start_save(rank.trainer, rank.spec, draft.tensors, True), rank.trainer.optimizer.updates
    result = meanwhile()
    dist.all_gather_object(blocks, saving.result())
    if dist.get_rank() == 0:
        write_index(draft.tensors, [block for own in blocks for block in own])
        model, policy = rank.spec.model, rank.config.policy
        write_model_files(draft, model, policy.precision, Tokenizer(policy.tokenizer, None).hf, model.end_tokens)
        draft.write_state(Progress(step, optimizer_updates=updates), rank.config.settings())
        store.commit(draft, step)
    dist.barrier()
    return result


def go_on(device, overrides, folder):
    """Loads the newest checkpoint if there is one, updates, and saves while it updates again."""
    rank, store, step = Rank(device, overrides), store_at(folder), 0
    for checkpoint in store.newest_first()[:1]:
        step = checkpoint.progress().total_steps
        restore(rank.trainer, rank.spec, checkpoint.tensors, checkpoint.progress().optimizer_updates)
    dist.barrier()
    record = rank.update(step + 1)
    save(rank, store, step + 1, meanwhile=lambda: rank.update(99))
    return record


def unbroken(device, overrides, steps):
    rank = Rank(device, overrides)
    return [rank.weights(), *(rank.update(step) for step in range(1, steps + 1))]


def save_for_ever(overrides, folder, ready):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rank, store = Rank(torch.device("cpu"), overrides), store_at(folder, keep_top_k=1)
    store.discard_unfinished()
    for step in itertools.count(1 + max((own.progress().total_steps for own in store.newest_first()), default=0)):
        for shard in rank.trainer.shards:
            shard.data.fill_(step)
        save(rank, store, step)
        ready.set()


def read_with_megatron(device, folder):
    wanted = {
        key: dist_checkpointing.ShardedTensor.from_rank_offsets(key, torch.zeros(block.shape))
        for key, (block, *_) in StoredTensors(folder).blocks.items()
    }
    return dist_checkpointing.load(wanted, str(folder))


class Trap:
    """Unpickling it leaves a file behind."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)

    def as_bytes(self):
        return pickle.dumps(self)
