"""Runs on hosts, with the system's Python (3.9 or later) and the standard library alone.

It gathers and never judges. It is sent over standard input, so it needs no install. Only `lock`
writes.
"""
