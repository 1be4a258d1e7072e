"""Whether a model fits on given GPUs, and how fast it could run there.

Arithmetic only, but for `measure`.
"""
