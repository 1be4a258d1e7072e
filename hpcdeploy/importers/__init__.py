"""Writes cluster files from what a site already has."""
