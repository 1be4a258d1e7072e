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
Yes = Annotated[bool, Option("--yes", "-y", help="Agree to all that the plan would ask about.")]
NoValidate = Annotated[
    bool, Option("--no-validate", help="Run no checks, afterwards or before resuming a node.")
]
Batch = Annotated[
    int | None, Option(metavar="N", min=1, help="Nodes to drain at a time. Default: a quarter.")
]
Wait = Annotated[
    str | None,
    Option(metavar="TIME", help="How long to wait for a batch's jobs. Default: no limit."),
]
