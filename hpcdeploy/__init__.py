"""One file describes a GPU cluster. One command makes the hosts match it and proves that they work."""

__version__ = "0.1.0"
