"""Weight sync, which recipes call a refit: the policy's weights go to the inference engines, and are verified.

1. Plan, once: each engine worker says which shards it keeps (plan.py, table.py). They are ordered (order.py), packed
   into buckets (buckets.py), and given sources and rounds (routing.py).
2. Senders (sender.py, assembly.py): in each round, one all-to-all brings every sender, a trainer rank, a bucket.
   A matrix that the engine holds quantised leaves the rank that has it as values and scales (encoding.py).
3. Transports (transports.py, signals.py): the worker reads the bucket by CUDA IPC or shared memory if colocated, else
   by NCCL or Gloo. Its sender fills the next bucket meanwhile.
4. Receivers (receiver.py): the worker checksums the tensors and loads them.
5. Checksums (verification.py): the driver compares both ends', and checks that the engine's parameters changed.

In a delta refit, step 3 carries only what changed (delta.py), and may go through files (shared_folder.py).
coordinator.py starts these steps. runtime/refit.py adds offloading, and compares log-probabilities afterwards.
"""
