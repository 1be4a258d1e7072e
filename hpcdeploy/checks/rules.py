"""Rules for check overrides."""

import re

from hpcdeploy.base.suggest import sentences, suggest
from hpcdeploy.spec import values
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.rules.rule import Finding, Findings, rule


@rule("checks.*.min", "checks.*.skip")
def overrides_fit_their_checks(cluster: Cluster) -> Findings:
    if not cluster.spec.checks:
        return
    # Only the checks know their ids. They are slow to import, and most files override none.
    from hpcdeploy.checks.engine.registry import all_checks

    units = {check.id: check.unit for check in all_checks().values()}
    units |= {one.part_of: one.unit for one in all_checks().values() if one.part_of and one.unit}
    for name, override in cluster.spec.checks.items():
        path = ("checks", name)
        if name not in units:
            yield Finding(
                path, "unknown-reference", f"No check is named {name!r}.", suggest(name, units)
            )
        elif bool(override.min) == bool(override.skip):
            yield Finding(
                path, "invalid", "An override takes one of `min` and `skip`.", "Give exactly one."
            )
        elif override.min and not units[name]:
            yield Finding(
                (*path, "min"), "invalid", f"{name} has no threshold.", "Remove it, or use `skip`."
            )
        elif override.min and units[name] == "GB/s":
            try:
                values.bandwidth(override.min)
            except ValueError as error:
                yield Finding((*path, "min"), "invalid", *sentences(error))
        elif override.min and not re.fullmatch(
            rf"[0-9]+(\.[0-9]+)? *({units[name]})?", override.min
        ):
            yield Finding(
                (*path, "min"),
                "invalid",
                f"{override.min!r} is not a rate.",
                f"Give it in {units[name]}.",
            )
