"""Desired state to an Ansible tree.

Nothing here looks at a host: the same input gives the same bytes.
"""
