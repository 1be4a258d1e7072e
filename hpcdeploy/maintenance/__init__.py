"""Taking hosts out of service and putting them back.

Who may do that to which node is in `agent.health.policy`, because nodes need it too.
"""
