"""Rules for Slurm's accounts and qualities of service."""

from hpcdeploy.base.suggest import suggest
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.spec.document import KeyPath
from hpcdeploy.spec.rules.rule import Finding, Findings, rule


@rule("scheduler.accounts", "scheduler.qos")
def accounts_name_what_is_declared(cluster: Cluster) -> Findings:
    if not (scheduler := cluster.spec.scheduler):
        return
    accounts, levels = scheduler.accounts, ["normal", *scheduler.qos]
    for name, account in accounts.items():
        here = ("scheduler", "accounts", name)
        for level in (level for level in account.qos if level not in levels):
            yield Finding(
                (*here, "qos"),
                "unknown-reference",
                f"No QoS is named {level!r}.",
                suggest(level, levels),
            )
        above, parent = [name], account.parent
        while parent in accounts and parent not in above:
            above, parent = [*above, parent], accounts[parent].parent
        if account.parent and account.parent not in accounts:
            message = f"No account is named {account.parent!r}."
            yield Finding(
                (*here, "parent"), "unknown-reference", message, suggest(account.parent, accounts)
            )
        elif parent == name:
            yield Finding(
                (*here, "parent"),
                "conflict",
                f"{name} is a part of itself.",
                "Remove one `parent`.",
            )
    for level in (level for level in scheduler.qos if level != "normal"):
        if not any(level in account.qos for account in accounts.values()):
            remedy = "List it in an account's `qos`."
            yield Finding(
                ("scheduler", "qos", level), "unused", "No job may have it.", remedy, "warning"
            )


@rule()
def slurm_tells_the_names_apart(cluster: Cluster) -> Findings:
    for key in ("accounts", "qos") if cluster.spec.scheduler else ():
        seen = {"root": "its own root account"} if key == "accounts" else {}
        for name in getattr(cluster.spec.scheduler, key):
            if (other := seen.setdefault(name.lower(), name)) != name:
                yield Finding(
                    ("scheduler", key, name),
                    "name-clash",
                    f"Slurm reads this as {other}.",
                    "Rename it.",
                )


@rule("scheduler.kind", "nodes")
def limits_have_something_to_count(cluster: Cluster) -> Findings:
    if not (scheduler := cluster.spec.scheduler):
        return
    if (
        "accounting" in scheduler.model_fields_set
        and not scheduler.accounting
        and (scheduler.accounts or scheduler.qos)
    ):
        yield Finding(
            ("scheduler", "accounting"),
            "conflict",
            "`accounts` and `qos` need accounting.",
            "Remove this.",
        )
    has_gpus = any(host.group.spec.gpus for host in cluster.with_role("compute"))
    if has_gpus:
        return
    entries: dict[KeyPath, object] = {("users", n): user for n, user in cluster.spec.users.items()}
    entries |= {("scheduler", "accounts", name): one for name, one in scheduler.accounts.items()}
    entries |= {("scheduler", "qos", name): one for name, one in scheduler.qos.items()}
    for path, entry in entries.items():
        for key in ("max_gpus", "gpu_hours"):
            if getattr(entry, key, None):
                message = "No compute host declares GPUs, so Slurm has none to count."
                yield Finding((*path, key), "conflict", message, "Remove it, or declare `gpus`.")
