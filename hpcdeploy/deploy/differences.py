"""Finds the resources of a part that differ on a host, and notes what stands in their way."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace

from hpcdeploy.deploy import compare
from hpcdeploy.deploy.access import Access
from hpcdeploy.deploy.asking import Asking
from hpcdeploy.deploy.compare import Conflict, Difference, NotApplicable
from hpcdeploy.deploy.costs import Costs, Due
from hpcdeploy.deploy.findings import Findings
from hpcdeploy.deploy.host_state import HostState
from hpcdeploy.remote.ask import Answers, Unknown
from hpcdeploy.schedulers.interface import KEPT_FOR_JOBS
from hpcdeploy.state import grants, words
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import (
    Block,
    Command,
    File,
    Resource,
    ResourceId,
    Service,
    User,
    UserGroup,
)


class Differences:
    def __init__(
        self,
        asking: Asking,
        adopt: Collection[str],
        controller: Answers | None,
        access: Access,
        costs: Costs,
        findings: Findings,
    ) -> None:
        self._asking = asking
        self._adopt = adopt
        self._controller = controller
        self._access = access
        self._costs = costs
        self._findings = findings
        self._suspects: dict[Hashable, list[Resource]] = {}
        # The hosts that cannot have a resource, by the resource and the reason.
        self.not_applicable: dict[str, list[str]] = defaultdict(list)

    def of(self, state: HostState, part: Part) -> Iterator[Due]:
        changed: set[str] = set()
        in_place: set[ResourceId] = set()
        alike = self._likeness(state, part)
        resources = self._suspects.get(alike)
        if resources is None:
            resources = self._asked_about(state, part)
        for resource in resources:
            difference = self._compare(state, resource)
            if isinstance(difference, NotApplicable):
                continue
            if isinstance(resource, User | UserGroup):
                resource, difference = self._access.review(
                    part, resource, difference, state.owned, state.declared, state.answers
                )
            elif isinstance(resource, Service):
                resource, difference = self._after(changed, state, part, resource, difference)
            if not difference:
                in_place.update([resource.id] if grants.is_per_user(resource) else [])
                continue
            self._require_adoption(state, part, resource, difference)
            if isinstance(resource, Command) and difference.consequence:
                # `apply` asks about it before it starts.
                resource = replace(resource, needs_consent=False)
            if isinstance(resource, Command) and resource.mounts:
                state.unmounted.add(resource.mounts)
            changed.add(resource.name)
            yield Due(resource, resource.id, difference)
        if alike:
            self._suspects[alike] = [own for own in resources if own.id not in in_place]

    def _likeness(self, state: HostState, part: Part) -> Hashable:
        """The same for hosts whose users need the same. None for a part with no users."""
        if not (bundles := self._asking.of(part).bundles.values()):
            return None
        answers = tuple(state.answers.identity(own) for own in bundles if own in state.answers)
        return part.resources, answers, state.owned, state.declared, frozenset(state.unmounted)

    def _asked_about(self, state: HostState, part: Part) -> list[Resource]:
        """Less what another host has read on shared storage."""
        bundles = self._asking.of(part).bundles
        left = {storage for storage, own in bundles.items() if storage and own not in state.answers}
        return [r for r in part.resources if r.storage not in left or not grants.is_per_user(r)]

    def _compare(self, state: HostState, resource: Resource) -> Difference | NotApplicable | None:
        """NotApplicable also stands for what is refused or left out, once that is noted."""
        host = state.host.name
        try:
            result = compare.compare(resource, state.answers, self._controller)
        except Conflict as error:
            remedy = resource.remedy if isinstance(resource, Command) else "Change one of the two."
            self._findings.refuse(host, "conflict", str(error), remedy)
            return NotApplicable(str(error))
        except Unknown as error:
            if not isinstance(resource, Command) or not resource.isolated:
                raise
            what = f"one step is left out, as its state cannot be read: {error}"
            self._findings.error(host, "unknown-state", what, resource.remedy)
            return NotApplicable(what)
        if isinstance(result, NotApplicable):
            self.not_applicable[f"{resource.id}: {result.reason}"].append(host)
        if not result and resource.storage in state.unmounted:
            what = f"unless storage.{resource.storage} has it, once that is mounted"
            return Difference("update", what)
        return result

    def _after(
        self,
        changed: set[str],
        state: HostState,
        part: Part,
        service: Service,
        difference: Difference | None,
    ) -> tuple[Service, Difference | None]:
        """What a service needs once these files have changed."""
        inputs = changed.intersection(service.inputs)
        if not inputs and not difference:
            return service, None
        reloading = replace(service, reloading=True, cost="live")
        if difference:
            return reloading if difference.outdated and not inputs else service, difference
        names = ", ".join(sorted(inputs))
        if service.reload and self._costs.takes_reload(part, inputs, state.answers):
            return reloading, Difference("update", f"reconfigure for {names}")
        return service, Difference("update", f"restart for {names}")

    def _require_adoption(
        self, state: HostState, part: Part, resource: Resource, difference: Difference
    ) -> None:
        was_there_first = difference.replaces and resource.id not in state.owned
        if not was_there_first or not resource.needs_adopt or part.section in self._adopt:
            return
        if isinstance(resource, Command):
            listed = "; ".join(difference.diff.splitlines())
            what = f"{words.thing(resource.id)} would replace what was there first ({listed})"
        else:
            what = f"{words.thing(resource.id)} was there first, and differs from the cluster file"
        remedy = (
            f"Pass `--adopt {part.section}` to replace it, "
            f"or leave `{part.section}` out of `manage`."
        )
        self._findings.refuse(part.host, "adopt", what, remedy)


def overwrites(state: HostState, differing: Sequence[Due]) -> dict[str, str]:
    return {
        due.resource.name: digest
        for due in differing
        if due.subject in state.owned and (digest := _overwritten(due.resource, state.answers))
    }


def _overwritten(resource: Resource, answers: Answers) -> str | None:
    """The SHA-256 of the text that is lost when the resource is written."""
    if not isinstance(resource, File | Block):
        return None
    found = answers[compare.question(resource)]
    if isinstance(resource, File):
        if not found.exists or found.sha256 == resource.sha256:
            return None
        # No state of the history has the lines that a plan added for the sake of jobs.
        own, added = re.subn(rf"(?m)^.*{KEPT_FOR_JOBS}\n", "", found.text or "")
        return hashlib.sha256(own.encode()).hexdigest() if added else found.sha256
    _, begun, rest = (found.text or "").partition(f"{Block.BEGIN}\n")
    return hashlib.sha256(rest.partition(Block.END)[0].encode()).hexdigest() if begun else None
