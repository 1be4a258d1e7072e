"""One folder for each scheduler. These modules in it are found by their names:

- `components`: its `COMPONENTS` say what hosts get. They run only where it is the cluster's.
- `rules` and `*_rules`: what `lint` finds in a file that names it.
- `setup`: its `SETUP` answers what the rest of hpcdeploy has to know. See `interface`.
- `checks` and `*_check`, if it has its own.

The commands that submit and list its jobs also run on hosts, and so are in `agent.schedulers`.
"""
