"""Slurm: the site profile, snapshots, submitting a command under ray.sub, and what runs on each node."""
