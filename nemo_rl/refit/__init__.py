"""Weight sync, which recipes call a refit: the policy's weights go to the inference engines, and are verified.

1. Plan (plan.py), once: each engine worker says which shards it keeps, and they are packed into buckets.
2. Senders (source.py, assembly.py): in each round, a worker's sender, a trainer rank, gathers one bucket. A matrix that
   the engine holds quantised leaves the rank that has it as values and scales (encoding.py).
3. Transports (transports.py): the worker reads it by CUDA IPC or shared memory if colocated, else by NCCL or Gloo.
4. Receivers (receiver.py): the worker checksums the tensors and loads them.
5. Checksums (verification.py): the driver compares both ends', and checks that the engine's parameters changed.

In a delta refit, step 3 carries only what changed (delta.py), and may go through files (shared_folder.py).
coordinator.py drives these steps. runtime/refit.py adds offloading, and compares log-probabilities afterwards.
"""
