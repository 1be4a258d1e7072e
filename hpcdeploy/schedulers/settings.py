"""The resources that bring a scheduler's own database into line with the cluster file."""

import base64
import json
import zlib
from collections.abc import Iterator

from hpcdeploy.agent.schedulers.settings import engine
from hpcdeploy.components.component import Site, template
from hpcdeploy.remote.packer import pack
from hpcdeploy.state.parts import state_folder
from hpcdeploy.state.resources import Command, File, Folder, Resource


class SettingsSync:
    def __init__(
        self, site: Site, objects: engine.Objects, store: type[engine.Store], *arguments: str
    ) -> None:
        self._folder = f"{state_folder(site.cluster)}/{site.cluster.scheduler}"
        start = f"sys.exit(main({store.__name__}(*{arguments!r}), sys.argv[1:]))"
        program = (
            f"{template('system-python.sh')}{pack(engine.__name__, store.__module__)}{start}\n"
        )
        rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(own)}" for name, own in objects.items())
        wanted = f'{{"format": {engine.FORMAT}, "objects": {{\n{rows}\n}}}}\n'
        self._program = program
        self._wanted = base64.b64encode(zlib.compress(wanted.encode())).decode()
        self._files = (
            File(
                name=f"{self._folder}/settle",
                content=program.encode(),
                mode=0o755,
                private=True,
                internal=True,
            ),
            File(name=f"{self._folder}/wanted.json", content=wanted.encode(), internal=True),
        )

    def files(self) -> Iterator[Resource]:
        yield Folder(name=self._folder, internal=True)
        yield from self._files

    def command(self, name: str, remedy: str, option: str = "") -> Command:
        # The guard brings its own copy of the program, since a plan is made before that is written.
        guard = (
            f"/usr/bin/python3 -I - check {self._folder} {self._wanted} {option} "
            "<<'END_OF_PROGRAM'\n"
            f"{self._program}END_OF_PROGRAM\n"
        )
        script = f"{self._folder}/settle apply {option}"
        return Command(name=name, guard=guard, script=script, remedy=remedy)
