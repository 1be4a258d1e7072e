"""Taking hosts out of service and putting them back.

What is decided for a node is in `agent.healing`, which runs on the controller.
"""
