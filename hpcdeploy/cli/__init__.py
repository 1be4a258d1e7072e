"""The command line: arguments in, readable output out.

Heavy modules are imported by the commands that use them.
"""
