"""Runs inside the Ansible that `apply` starts, and nowhere else.

It builds on Ansible's and Mitogen's own classes, so a new minor release of either needs the lab's
tests.
"""
