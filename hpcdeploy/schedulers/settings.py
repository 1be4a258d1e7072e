"""The resources that bring a scheduler's own database into line with the cluster file."""

import json
from collections.abc import Iterator

from hpcdeploy.agent.schedulers.settings import engine
from hpcdeploy.components.component import Site, template
from hpcdeploy.remote.bundle import bundle
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import Command, File, Folder, Resource


class Settler:
    def __init__(
        self, site: Site, objects: engine.Objects, store: type[engine.Store], *arguments: str
    ) -> None:
        self._folder = f"{state_folder(site.cluster)}/{site.cluster.scheduler}"
        start = f"sys.exit(main({store.__name__}(*{arguments!r}), sys.argv[1:]))"
        program = f"{template('system-python.sh')}{bundle((store.__module__,))}\n{start}\n"
        # An object to a line, so that a plan's diff names the one that changes.
        rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(own)}" for name, own in objects.items())
        wanted = f'{{"format": {engine.FORMAT}, "objects": {{\n{rows}\n}}}}\n'
        self._files = (
            File(name=f"{self._folder}/settle", content=program.encode(), mode=0o755, private=True),
            File(name=f"{self._folder}/wanted.json", content=wanted.encode()),
        )

    def files(self) -> Iterator[Resource]:
        yield Folder(name=self._folder)
        yield from self._files

    def command(self, name: str, remedy: str, option: str = "") -> Command:
        # A plan is made before the files are written.
        sums = " ".join(f"'{file.sha256}  {file.name}'" for file in self._files)
        guard = (
            f"printf '%s\\n' {sums} | sha256sum --check --status || {{ echo 'as in wanted.json'; "
            f"exit 1; }}\n"
        )
        program = f"{self._folder}/settle"
        return Command(
            name=name,
            guard=f"{guard}{program} check {option}",
            script=f"{program} apply {option}",
            remedy=remedy,
        )
