"""All code that runs on hosts, where hpcdeploy is not installed.

It keeps to Python 3.9 and its standard library. `remote.pack` turns one call of it into a program.
A package's `__init__.py` is never packed, so it holds no code.
"""
