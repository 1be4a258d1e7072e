"""`node_access: jobs`, through Slurm's PAM module."""

from collections.abc import Iterator

from hpcdeploy.agent.changes import pam
from hpcdeploy.agent.changes.answer import GuardAnswer
from hpcdeploy.components.component import Site, component, shared_by_hosts, system_of, template
from hpcdeploy.components.program import program
from hpcdeploy.schedulers.slurm.conf import FOLDER
from hpcdeploy.schedulers.slurm.packages import is_the_sites, packages
from hpcdeploy.spec.cluster import Group, Host
from hpcdeploy.state.resources import HOST, Command, File, Resource

_MAY_LOG_IN = f"{FOLDER}/may-sudo"
_EARLIER_JOBS = f"{FOLDER}/jobs-before-node-access"
_LIST_JOBS = "SLURM_TIME_FORMAT=%s timeout 20 squeue --all --noheader -t R -o '%u %A %S'"
_POLICY = f"{FOLDER}/hpcdeploy_adopt.cil"


@component("scheduler", "controller")
def node_access(site: Site, host: Host) -> Iterator[Resource]:
    assert site.cluster.spec.scheduler
    is_only_a_node = host.has("compute") and not host.has("controller", "login")
    if site.cluster.spec.scheduler.node_access == "jobs" and is_only_a_node:
        yield from packages(site, host, "slurm-pam")
        yield _has_the_module(is_the_sites(site.cluster, system_of(host)))
        if system_of(host).installer == "dnf":
            yield from _selinux(site)
        yield from _rules(site, host.group)


def _has_the_module(is_the_sites: str) -> Command:
    """Without it, users would be refused on the nodes of their own jobs."""
    places = "/lib*/security /lib/*/security /usr/local/lib*/security"
    check = (
        f"{is_the_sites} || exit 0\n"
        f"for folder in {places}; do [ ! -e $folder/pam_slurm_adopt.so ] || exit 0; done\n"
        f"echo '{GuardAnswer(refused=True).printed()}its own Slurm has no pam_slurm_adopt'; exit 1"
    )
    remedy = "Install that module, or set `scheduler.node_access: open`."
    return Command(name="Slurm's PAM module", guard=check, script=check, remedy=remedy)


@shared_by_hosts
def _selinux(site: Site) -> tuple[Resource, ...]:
    policy = File(name=_POLICY, content=template("adopt.cil").encode())
    loaded = site.stamp("selinux-adopt")
    return (
        policy,
        Command(
            name="SELinux lets sshd reach jobs",
            guard=(
                "selinuxenabled 2>/dev/null || exit 0\n"
                f"grep -qsx {policy.sha256} {loaded} || ! echo 'the policy is not loaded'"
            ),
            script=f"semodule -i {_POLICY}; echo {policy.sha256} > {loaded}",
            undo=f"semodule -r hpcdeploy_adopt 2>/dev/null || true; rm -f {loaded}",
        ),
    )


@shared_by_hosts
def _rules(site: Site, group: Group) -> tuple[Resource, ...]:
    test = template("may-log-in.sh", earlier=_EARLIER_JOBS, listing=_LIST_JOBS)
    return (
        File(name=_MAY_LOG_IN, content=test.encode(), mode=0o755),
        Command(
            name="note the jobs that run already",
            guard=f"[ -e {_EARLIER_JOBS} ] || ! echo 'their owners can log in until they end'",
            script=f'jobs=$({_LIST_JOBS} -w "{HOST}"); printf %s "$jobs" > {_EARLIER_JOBS}',
            undo=f"rm -f {_EARLIER_JOBS}",
        ),
        program(
            pam.only_into_jobs,
            group.ssh.user,
            _MAY_LOG_IN,
            bool(site.cluster.spec.directory),
            revert="pam",
            name="logins only into jobs",
            undo=f"sed -i '/^{pam.BEGIN}$/,/^{pam.END}$/d; s/^.*{pam.WAS}//' /etc/pam.d/sshd",
            remedy="Look at `journalctl -t sshd -t sshd-session` there.",
        ),
    )
