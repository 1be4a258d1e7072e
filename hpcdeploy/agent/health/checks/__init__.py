"""The checks that need only the node. Each is one function under `@node_check`, in any module here.

`validate` and the node's own health check both run them, so they cannot disagree.
"""
