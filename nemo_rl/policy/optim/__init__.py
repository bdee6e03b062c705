"""Optimizers: AdamW, Muon, SGD and SignSGD, their state, and the reduction of gradients over replicas."""
