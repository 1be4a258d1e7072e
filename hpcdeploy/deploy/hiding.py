"""Keeps the file's secrets out of what other programs say, as a daemon that quotes its settings."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote

from hpcdeploy.agent.probe.system import ReadFile
from hpcdeploy.remote.ask import Unknown, ask
from hpcdeploy.spec import secrets
from hpcdeploy.spec.cluster import Cluster

WITHHELD = "What it said is not shown: it may hold a secret, and those cannot be read."
# A shorter part of a secret is also a part of much else.
_SHORTEST_PART = 6


def hider(cluster: Cluster) -> Callable[[str], str]:
    """The secrets are held in memory only."""
    questions = [ReadFile(path, with_text=True) for path in secrets.files(cluster).values()]
    if not questions or not cluster.controller:
        return lambda said: said
    controller = cluster.controller.name
    try:
        answers = ask(cluster, {controller: questions}).of(controller)
        texts = [answers[question].text or "" for question in questions]
    except Unknown:
        return lambda said: said and WITHHELD
    return lambda said: hidden(said, texts)


def hidden(said: str, texts: Iterable[str]) -> str:
    forms = {form for text in texts for form in _forms(text)}
    if not forms:
        return said
    return re.sub("|".join(map(re.escape, sorted(forms, key=len, reverse=True))), "***", said)


def _forms(text: str) -> Iterator[str]:
    """Programs quote a line, a word or a part of a URL, and escape it in their own way."""
    for line in filter(None, map(str.strip, text.splitlines())):
        parts = re.split(r"[\s/?&=:@#\"'\\]+", line)
        for piece in (line, *(part for part in parts if len(part) >= _SHORTEST_PART)):
            yield from (piece, json.dumps(piece)[1:-1], quote(piece, safe=""))
