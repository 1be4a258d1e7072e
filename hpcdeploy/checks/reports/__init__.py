"""Findings as files for people and for other tools."""
