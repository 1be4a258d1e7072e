"""The cluster file: its models, the loader that keeps line numbers, and the cross-checks."""
