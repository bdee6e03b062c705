"""Measuring how much of the sampler-trainer mismatch comes from each cause."""
