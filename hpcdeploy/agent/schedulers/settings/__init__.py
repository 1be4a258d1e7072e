"""Settings that a scheduler keeps in its own database, and takes only through its admin command.

This runs on the controller, with Python 3.9 and its standard library.
"""
