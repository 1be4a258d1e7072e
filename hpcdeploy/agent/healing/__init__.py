"""Which nodes are in service, and why not.

The controller keeps a `record` of each node. Nodes, admins and rollouts bring `observations`, and
`decide` makes the new records and the actions from them. `controller` runs that under a lock.
"""
