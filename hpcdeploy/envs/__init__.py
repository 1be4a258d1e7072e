"""Conda environments: what to solve for, the locks, and getting packages onto hosts."""
