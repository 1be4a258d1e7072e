"""Reaching hosts: over SSH, on this machine, or in the lab."""
