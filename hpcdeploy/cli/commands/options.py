"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

File = Annotated[Path, Argument(metavar="FILE", help="The cluster file.", readable=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Lab = Annotated[bool, Option("--lab", help="Use the file's lab, never its real hosts.")]
Limit = Annotated[str | None, Option(metavar="SEL", help="Only these groups, sets or hosts.")]
Adopt = Annotated[
    list[str] | None,
    Option(metavar="SECTION", help="Replace what was there first, in this section."),
]
