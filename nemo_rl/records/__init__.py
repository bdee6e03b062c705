"""The records that flow from the engines to the loss: requests, trajectories, samples, micro-batches and dumps."""
