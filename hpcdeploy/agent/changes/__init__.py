"""Changes that depend on what a host has, such as its network back end. They run there, with Python
3.9.

`components.program` joins a module and those that it imports into one script, so their names must
not clash.
"""
