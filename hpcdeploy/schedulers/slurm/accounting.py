"""MariaDB, slurmdbd and the accounts, on Slurm's first controller."""

import shlex
from collections.abc import Iterator

from hpcdeploy.agent import archive
from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.agent.schedulers.settings.sacctmgr import Sacctmgr
from hpcdeploy.components.component import Site, packages, system_of, template
from hpcdeploy.schedulers.settings import SettingsSync
from hpcdeploy.schedulers.slurm import accounts as slurm_accounts
from hpcdeploy.schedulers.slurm import packages as slurm_packages
from hpcdeploy.schedulers.slurm.accounts import DATABASE
from hpcdeploy.schedulers.slurm.budgets import budgets
from hpcdeploy.schedulers.slurm.conf import FOLDER, setting
from hpcdeploy.spec.cluster import Host
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import Command, File, Folder, Resource, Service

_TUNING = {"apt": "/etc/mysql/conf.d/hpcdeploy.cnf", "dnf": "/etc/my.cnf.d/hpcdeploy.cnf"}
_DROP_INS = "/etc/systemd/system/slurmdbd.service.d"
_ANSWERS = "timeout 10 sacctmgr --noheader show cluster"
# A conversion has no time limit. A slurmdbd that cannot reach its database would try for ever, so it
# is waited for only this many seconds after it was last seen connected.
PATIENCE = 300
CONVERTING = f"mariadb -Ne 'SHOW PROCESSLIST' | grep -qw {DATABASE}"
_REMEDY = "Look at `journalctl -u slurmdbd`."


def before_slurmctld(site: Site, host: Host) -> Iterator[Resource]:
    if slurm_accounts.own_database(site.cluster):
        yield _taking_the_server(site, host)
        yield from packages(host, "mariadb")
        yield from slurm_packages.packages(site, host, "slurmdbd")
        yield from _database(site, host)
        yield from _daemon(site)
    if slurm_accounts.enforced(site.cluster):
        # A slurmctld that starts without them holds the queued jobs.
        yield from _sync(site).files()
        yield _sync(site).command("accounts", _REMEDY, "--early")


def after_slurmctld(site: Site) -> Iterator[Resource]:
    objects = slurm_accounts.objects(site.cluster) if slurm_accounts.enforced(site.cluster) else {}
    if any(key.endswith(":gres/gpu") for own in objects.values() for key in own):
        yield _sync(site).command("limits on GPUs", _REMEDY, "--late")
    yield from budgets(site)


def joining(site: Site) -> str:
    """Runs before slurmctld takes its settings.

    From 24.11 on, a slurmctld without accounting draws an id for its cluster, and stops if the
    database has another. With no id saved, it takes the database's.
    """
    if "slurmdbd" not in setting(site.cluster, "AccountingStorageType"):
        return ""
    saved = shlex.quote(f"{setting(site.cluster, 'StateSaveLocation')}/clustername")
    return (
        f"if grep -qs '|' {saved} &&\n"
        "  ! timeout 5 scontrol show config | grep -q accounting_storage/slurmdbd\n"
        f"then sed -i 's/|.*//' {saved}; fi\n"
    )


def _sync(site: Site) -> SettingsSync:
    return SettingsSync(
        site, slurm_accounts.objects(site.cluster), Sacctmgr, site.cluster.name.lower()
    )


def _taking_the_server(site: Site, host: Host) -> Command:
    """The mark goes before the package, so that a killed run's server is known as ours."""
    mark = f"{state_folder(site.cluster)}/own-database"
    is_there = "command -v mariadbd || command -v mysqld || [ -d /var/lib/mysql/mysql ]"
    return Command(
        name="database server",
        guard=(
            f"[ ! -e {mark} ] && [ ! -e {_TUNING[system_of(host).installer]} ] || exit 0\n"
            f"if {{ {is_there}; }} >/dev/null; then\n"
            f"  echo '{GuardAnswer(replaces=True).printed()}restart the database server, and close it to the network'\n"
            "else echo 'install MariaDB'; fi\n"
            "exit 1"
        ),
        script=f"touch {mark}",
        needs_adopt=True,
    )


def _database(site: Site, host: Host) -> Iterator[Resource]:
    # Slurm advises 4 GiB or more, and a log of a quarter of that.
    pool = min(max((host.group.spec.memory or 0) // 8 // 2**20, 256), 4096)
    tuning = File(
        name=_TUNING[system_of(host).installer], content=template("mariadb.cnf", pool=pool).encode()
    )
    yield tuning
    yield Service(
        name="mariadb",
        stamp=site.stamp("mariadb"),
        inputs=(tuning.name,),
        ready="mariadb -e 'SELECT 1'",
    )
    restored = f"{state_folder(site.cluster)}/{archive.DUMP}"
    yield Command(
        name="restored accounting database",
        guard=f"[ ! -e {restored} ] || ! echo 'is yet to be loaded'",
        script=template(
            "load-database.sh", file=restored, database=DATABASE, dump=slurm_accounts.DUMP
        ),
        remedy=f"Look at what MariaDB says of {restored}.",
    )
    yield Command(
        name="accounting database",
        guard=(
            f"runuser -u slurm -- mariadb {DATABASE} -e 'SELECT 1' >/dev/null 2>&1 || ! echo "
            "'closed to slurm'"
        ),
        script=template("accounting-database.sh", database=DATABASE),
        remedy="root must be able to use `mariadb` without a password.",
    )


def _daemon(site: Site) -> Iterator[Resource]:
    keys, folder = (
        slurm_accounts.daemon_settings(site.cluster),
        f"{state_folder(site.cluster)}/slurmdbd",
    )
    assert site.cluster.spec.scheduler
    lines = template("lines", lines=[f"{key}={value}" for key, value in keys.items()]).encode()
    if own := site.cluster.spec.scheduler.files.get("slurmdbd.conf"):
        lines = site.cluster.local_path(own).read_bytes()
    values = {"database": DATABASE, "folder": folder, "answers": _ANSWERS}
    files = (
        File(
            name=f"{FOLDER}/slurmdbd.conf",
            content=lines,
            owner="slurm",
            mode=0o600,
            needs_adopt=True,
            private=bool(own),
        ),
        File(
            name=f"{folder}/back-up",
            content=template("slurmdbd-back-up.sh", **values).encode(),
            mode=0o755,
        ),
        File(
            name=f"{_DROP_INS}/hpcdeploy.conf",
            content=template("slurmdbd.service", **values).encode(),
        ),
    )
    yield from (Folder(name=folder, mode=0o700), Folder(name=_DROP_INS), *files)
    # Before the service, whose restart and time limit would cut a conversion short.
    yield Command(
        name="convert the accounting database",
        guard=template("slurmdbd-convert.sh", **values, write=False),
        script=template(
            "slurmdbd-convert.sh", **values, converting=CONVERTING, patience=PATIENCE, write=True
        ),
        cost="restart",
        remedy=f"Look at `journalctl -u slurmdbd`. The database as it was is in {folder}.",
    )
    yield Service(
        name="slurmdbd",
        stamp=site.stamp("slurmdbd"),
        inputs=(files[0].name, files[2].name),
        ready=_ANSWERS,
    )
