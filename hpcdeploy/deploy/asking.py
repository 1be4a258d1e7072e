"""What each host is asked about its parts. The work grows with users plus hosts, not their product."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hpcdeploy.agent.probe.question import Bundle, Question
from hpcdeploy.deploy import compare
from hpcdeploy.state import grants
from hpcdeploy.state.parts import Part
from hpcdeploy.state.resources import Resource


class PartQuestions(NamedTuple):
    singles: list[Question[Any]]
    # About all users at once, by the shared storage that they look at. None is the host itself.
    bundles: dict[str | None, Bundle]


class Asking:
    def __init__(self) -> None:
        self._known: dict[tuple[Resource, ...], PartQuestions] = {}
        self._bundles: dict[tuple[Question[Any], ...], Bundle] = {}

    def of(self, part: Part) -> PartQuestions:
        if part.resources not in self._known:
            self._known[part.resources] = self._questions(part.resources)
        return self._known[part.resources]

    def _questions(self, resources: Sequence[Resource]) -> PartQuestions:
        singles = []
        per_user = defaultdict(list)
        for resource in resources:
            if grants.is_per_user(resource):
                per_user[resource.storage].append(compare.question(resource))
            else:
                singles.append(compare.question(resource))
        bundles = {
            storage: self._bundles.setdefault(tuple(own), Bundle(tuple(own)))
            for storage, own in per_user.items()
        }
        return PartQuestions(singles, bundles)

    def by_host(
        self, parts: Mapping[str, Sequence[Part]], unreachable: Collection[str] = ()
    ) -> dict[str, list[Question[Any]]]:
        """Homes on shared storage are left to the first host that can be reached."""
        taken: set[Bundle] = set()

        def questions(part: Part) -> Iterator[Question[Any]]:
            own = self.of(part)
            yield from own.singles
            for storage, bundle in own.bundles.items():
                if not storage or bundle not in taken:
                    taken.add(bundle)
                    yield bundle

        return {
            host: [question for part in own for question in questions(part)]
            for host, own in parts.items()
            if host not in unreachable
        }
