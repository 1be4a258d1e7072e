"""The checks that one host can judge alone.

`validate` runs them on what it gathered. They also run on the node, as the scheduler's health
check, so they keep to Python 3.9 and its standard library.
"""
