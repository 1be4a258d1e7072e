"""Apptainer images: their definitions, reproducible builds, and registries."""
