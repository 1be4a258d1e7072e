"""Slurm, with munge and the accounting database."""
