"""One folder for each scheduler. These modules in it are found by their names:

- `components`: its `COMPONENTS` say what hosts get. They run only where it is the cluster's.
- `rules` and `*_rules`: what `lint` finds in a file that names it.
- `setup`: its `SETUP` answers what the rest of hpcdeploy has to know. See `interface`.
- `checks` and `*_check`, if it has its own.

Its `declared.yaml` names its units and packages, for the components that all schedulers share:

- `account`: the user whose id is `scheduler.uid`, if its daemons have one.
- `units`: those of a `controller` and a `node` that must wait for mounts, and a node's for its GPUs.
- `never_restarted`: how the names begin of the units that needrestart must leave alone.
- `packages`: by purpose, under an installer's name, and under a system's where that differs.

The commands that submit and list its jobs also run on hosts, and so are in `agent.schedulers`.
"""
