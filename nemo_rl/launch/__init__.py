"""From a login node to a running job: Slurm, snapshots and the preflight."""
