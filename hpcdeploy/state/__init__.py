"""The vocabulary of desired state, which components write and which the renderer and the planner
both read.
"""
