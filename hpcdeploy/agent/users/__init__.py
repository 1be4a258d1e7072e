"""The commands for users' jobs.

`apply` puts them on hosts, so they keep to Python 3.9 and its standard library.
"""
