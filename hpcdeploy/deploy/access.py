"""What a plan does to people's access: what is taken back, what is given again, and new ids."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache

from hpcdeploy.agent.probe.system import AccountState, Describe
from hpcdeploy.agent.schedulers.interface import Job, job_list
from hpcdeploy.agent.schedulers.kinds import SCHEDULERS
from hpcdeploy.base.hostlist import fold
from hpcdeploy.base.problems import Problem
from hpcdeploy.deploy import compare, revoking
from hpcdeploy.deploy.changes import Plan
from hpcdeploy.deploy.compare import Difference
from hpcdeploy.deploy.findings import Findings
from hpcdeploy.remote.ask import Answers
from hpcdeploy.spec.cluster import Cluster, Host
from hpcdeploy.state import grants, ownership
from hpcdeploy.state.parts import Part, state_folder
from hpcdeploy.state.resources import Command, Resource, ResourceId, User, UserGroup


class Access:
    def __init__(
        self,
        cluster: Cluster,
        jobs: Sequence[Job],
        adopt: Collection[str],
        findings: Findings,
    ) -> None:
        self._cluster = cluster
        self._jobs = jobs
        self._adopt = adopt
        self._findings = findings
        self._holders = cache(_holders)
        # The users whose uid, gid or home changes on a host where hpcdeploy made them.
        self._moving: set[str] = set()

    def may_take(self, host: Host, resource_id: ResourceId, answers: Answers) -> bool:
        """Nothing is taken from the account that is used to reach the host, but its expiry date."""
        login = answers[Describe()].login
        if grants.holder(resource_id) != login or resource_id.kind == "expiry":
            return True
        what = f"{login} keeps the account, its keys, its groups and sudo, as you log in with it"
        remedy = "To take those, apply as another `ssh.user`."
        self._findings.warn(host.name, "own-account", what, remedy)
        return False

    def removals(
        self, host: Host, component: str, gone: Sequence[ResourceId], undo: dict[str, str]
    ) -> Iterator[tuple[Command, ResourceId, Difference]]:
        """What a removed user was given goes in one change with the account."""
        folder = state_folder(self._cluster)
        for resource_id in gone:
            command = ownership.removal(resource_id, folder, undo.get(resource_id))
            user = grants.holder(resource_id)
            if user and resource_id.kind == "user":
                own = [id for id in gone if id != resource_id and grants.holder(id) == user]
                # Its expiry date is the lock.
                taken = [ownership.removal(id, folder) for id in own if id.kind != "expiry"]
                yield self._locking(host, component, user, command, taken)
            elif not user or ResourceId.of("user", user) not in gone:
                yield command, resource_id, Difference("remove", "")

    def _locking(
        self, host: Host, component: str, user: str, lock: Command, taken: Sequence[Command]
    ) -> tuple[Command, ResourceId, Difference]:
        scripts = [lock.script, *(command.script for command in taken)]
        lines = ["disable the account, and take its keys, groups and sudo; its files stay"]
        consequence = None
        if component == revoking.COMPONENT:
            scripts.append(
                revoking.ending_logins(
                    self._cluster, host, user, self._jobs, only_connections=False
                )
            )
            lines.append("end its logins")
        scheduler = SCHEDULERS.get(self._cluster.scheduler)
        # On a retired host, users who stay in the cluster are locked too.
        if scheduler and user not in self._cluster.spec.users:
            if host is self._cluster.controller:
                scripts.append(f"({scheduler.hold(user)}) || true")
            if jobs := [job.id for job in self._jobs if job.user == user]:
                consequence = (
                    f"disables {user}, who has {job_list(jobs)}: those that run go on, "
                    "and those that wait are held"
                )
        difference = Difference("remove", "\n".join(lines), consequence=consequence)
        return replace(lock, script="\n".join(scripts)), ResourceId.of("user", user), difference

    def review(
        self,
        part: Part,
        resource: User | UserGroup,
        difference: Difference | None,
        owned: frozenset[ResourceId],
        declared: Collection[str],
        answers: Answers,
    ) -> tuple[Resource, Difference | None]:
        """Adds what follows from the host's past."""
        costs = list(_reuses(resource, owned, self._holders(owned)))
        if isinstance(resource, UserGroup):
            if difference and difference.replaces and "users" in self._adopt:
                costs.append(f"gives the group {resource.name} another gid, but not its files")
        else:
            found: AccountState = answers[compare.question(resource)]
            self._need_groups(part, resource, found, declared)
            if compare.is_locked(found):
                resource = replace(resource, unlock=True)
                # Nobody logs in to a service's account.
                if resource.shell:
                    costs.append(f"lets {resource.name} log in again, who was removed or disabled")
            if difference and difference.replaces and found.account:
                costs += self._move(part, resource, found, resource.id in owned)
            if not difference and (new := [id for id in grants.of(resource) if id not in owned]):
                has = ", ".join(
                    "its expiry date" if id.kind == "expiry" else grants.Membership.of(id).group
                    for id in new
                )
                difference = Difference("update", f"has {has} already; the file now decides that")
        if difference and costs:
            difference = replace(difference, consequence="; ".join(costs))
        return resource, difference

    def _need_groups(
        self, part: Part, user: User, found: AccountState, declared: Collection[str]
    ) -> None:
        for group in found.missing_groups:
            if ResourceId.of("group", group) not in declared:
                remedy = f"Declare it, as `groups: {{{group}: {{gid: 3001}}}}`, or mend the name."
                what = f"there is no group {group} for {user.name} to join"
                self._findings.refuse(part.host, "no-group", what, remedy)

    def _move(self, part: Part, user: User, found: AccountState, is_ours: bool) -> Iterator[str]:
        assert found.account
        if part.section == "scheduler":
            # With a new id, its daemons could no longer read their own state.
            uid, gid = found.account.uid, found.account.gid
            what = f"the user {user.name} has uid {uid} and gid {gid}"
            remedy = f"Set `scheduler.uid: {uid}` and `scheduler.gid: {gid}`. All hosts must agree."
            self._findings.refuse(part.host, "scheduler-ids", what, remedy)
            return
        if part.section in self._adopt and found.is_busy:
            what = f"{user.name} has processes, so the account's ids and home cannot change"
            remedy = f"Have {user.name} log out and let the jobs end. No host was changed."
            self._findings.refuse(part.host, "user-busy", what, remedy)
        if not is_ours:
            return
        moves = " and ".join(compare.moves(user, found.account))
        if part.section not in self._adopt:
            remedy = f"Pass `--adopt {part.section}` to change it on every host."
            self._findings.refuse(part.host, "adopt", f"{user.name} would get {moves}", remedy)
        self._moving.add(user.name)
        if found.account.home != user.home:
            yield f"gives {user.name} {moves}; the old home stays where it is"
        else:
            yield f"gives {user.name} {moves}; files outside the home keep the old id"

    def refusals(self, plan: Plan) -> Iterator[Problem]:
        """A user with two uids would lose files and jobs, so all hosts change or none."""
        changeable = plan.read - {item.part.host for item in plan.pending if item.held}
        for name in sorted(self._moving):
            start = f"The ids and the home of {name} can only change on all hosts at once"
            hosts = self._cluster.hosts.values()
            if left := [h.name for h in hosts if h.manages("users") and h.name not in changeable]:
                remedy = "Apply without --limit, once every host can be reached and changed."
                yield Problem("all-or-none", f"{start}, and this leaves out {fold(left)}.", remedy)
            if jobs := [job.id for job in self._jobs if job.user == name]:
                message = f"{start}, and {name} has {job_list(jobs)}."
                yield Problem("user-busy", message, "Let them end, or cancel them.")


def _holders(owned: frozenset[ResourceId]) -> dict[tuple[str, int], list[str]]:
    holders: dict[tuple[str, int], list[str]] = {}
    for number in (grants.Number.of(id) for id in owned if id.kind in ("uid", "gid")):
        holders.setdefault((number.kind, number.value), []).append(number.holder)
    return holders


def _reuses(
    resource: User | UserGroup,
    owned: frozenset[ResourceId],
    holders: dict[tuple[str, int], list[str]],
) -> Iterator[str]:
    """Files keep their owner's number, and so pass to whoever gets it next."""
    for number in grants.numbers(resource):
        if number.id in owned:
            continue
        if former := sorted(holders.get((number.kind, number.value), ())):
            yield (
                f"gives {resource.name} the {number.kind} {number.value} that "
                f"{' and '.join(former)} had, and every file that still has it"
            )
            return
