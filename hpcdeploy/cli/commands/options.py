"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hpcdeploy.spec.models.base import SECTIONS

File = Annotated[Path, Argument(metavar="FILE", help="The cluster file.", readable=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Lab = Annotated[
    bool, Option("--lab", help="Use the lab that `lab up` started, never the file's real hosts.")
]
Limit = Annotated[
    str | None,
    Option(metavar="SEL", help="Only these node groups, sets or hosts, as gpu[01-04],head1."),
]
Adopt = Annotated[
    list[str] | None,
    Option(
        metavar="SECTION",
        help="Replace settings that hpcdeploy did not make, in this section: "
        f"{', '.join(SECTIONS)}.",
    ),
]
Yes = Annotated[bool, Option("--yes", "-y", help="Answer yes to every question.")]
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
