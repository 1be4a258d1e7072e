"""Checks: probes gather evidence, and pure functions judge it.

To add one, write a function under `@check` in a module of `suites`. It reaches hosts only through
the survey's evidence, so that a saved run can be judged again. Those that need only the node are in
`agent.health.checks`.
"""
