"""One host's part in an upgrade of Slurm."""
