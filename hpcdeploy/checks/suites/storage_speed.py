"""How fast each host writes and reads shared storage and its own scratch space."""

import json
import re
import shlex
from collections.abc import Iterator
from functools import partial

from hpcdeploy.agent.health.result import Result, skipped
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output, Run
from hpcdeploy.checks.engine.idle import idle
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.checks.engine.verdicts import Reading, hardware, judge_readings
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.spec.cluster import Host

# Hosts share a server, and are not served evenly.
_SHARE_OF_SIBLINGS = 0.3
_NO_PLACE = 77
# Past the cache. dd stands in where there is no fio.
_SCRIPT = """\
for place in "$HOME" {path}/"$USER" {path}; do
  case $place/ in {path}/*) file=$(mktemp "$place/.hpcdeploy-speed-XXXXXX" 2>/dev/null) && break ;; esac
done
[ -n "$file" ] || {{ echo "$USER has no place to write there" >&2; exit {no_place}; }}
trap 'rm -f "$file"' EXIT; trap exit TERM; export LC_ALL=C; cd "$place"
if command -v fio >/dev/null; then
  fio --output-format=json --filename="${{file##*/}}" --size={mib}M --bs=4M --direct=1 --runtime={seconds} \\
    --name=write --rw=write --end_fsync=1 --name=read --stonewall --rw=read
else
  timeout -s INT {seconds} dd if=/dev/zero of="$file" bs=4M count=$(({mib} / 4)) oflag=direct conv=fsync 2>&1 || true
  timeout -s INT {seconds} dd if="$file" of=/dev/null bs=4M iflag=direct 2>&1 || true
fi
"""


def read_speeds(text: str) -> dict[str, float]:
    """In GB/s."""
    if '"jobs"' in text:
        jobs = json.loads(text[text.index("{") :])["jobs"]
        return {job["jobname"]: job[job["jobname"]]["bw_bytes"] / 1e9 for job in jobs}
    copied = re.findall(r"(?m)^([1-9]\d*) bytes .*copied, ([\d.e-]+) s", text)
    rates = (int(size) / float(seconds) / 1e9 for size, seconds in copied)
    return dict(zip(("write", "read"), rates, strict=False))


def _measure(survey: Survey, questions: dict[str, Run]) -> dict[str, Output | Unknown]:
    if survey.cluster.connection != "lab":
        return survey.ask(questions)
    # Lab hosts share one disk, so they take turns.
    return {name: survey.ask({name: question})[name] for name, question in questions.items()}


@check(
    "storage.speed",
    "Writing and reading past the cache, with fio or else dd, give 30% of the siblings' median. "
    "A warning",
    needs=Needs.SIBLINGS | Needs.LOAD,
    harm=Harm.SLOWS_JOBS,
    level="full",
    unit="GB/s",
)
def speed(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    hosts = [host for host in survey.hosts if host.has("compute")]
    places: dict[str, list[Host]] = {}
    for host in hosts:
        shared = [s.path for s in cluster.spec.storage.values() if cluster.storage_of(host, s.path)]
        for path in (*shared, *filter(None, [host.group.spec.scratch])):
            places.setdefault(path, []).append(host)
    if not places or not survey.evidence.can_give("storage.speed"):
        return
    taken = survey.evidence.keep("storage.speed", dict[str, str], lambda: idle(survey, hosts).taken)
    is_long = survey.evidence.record.level == "burn-in" and cluster.connection != "lab"
    mib, seconds = (4096, 60) if is_long else (256, 15)
    for path, own in sorted(places.items()):
        script = _SCRIPT.format(
            path=shlex.quote(path), mib=mib, seconds=seconds, no_place=_NO_PLACE
        )
        questions = {
            host.name: Run(script, 2 * seconds + 60, survey.user_on(host))
            for host in own
            if host.name not in taken and host.name not in survey.unfit
        }
        if not survey.evidence.can_give(f"storage.speed {path}"):
            continue
        answers = survey.recorded(
            f"storage.speed {path}", questions, partial(_measure, survey, questions)
        )
        speeds = {name: read_speeds(text_of(answer)) for name, answer in answers.items()}
        for way, what in (("write", "Writing"), ("read", "Reading")):
            readings = [
                Reading(
                    name,
                    "",
                    rates[way],
                    survey.minimum("storage.speed"),
                    hardware(cluster.hosts[name]),
                )
                for name, rates in speeds.items()
                if way in rates
            ]
            remedy = "Look at the host's link to the server, or at its disk."
            yield from judge_readings(
                "storage.speed", f"{what} {path}", "GB/s", readings, _SHARE_OF_SIBLINGS, remedy
            )
        # Where the user has no place, as on a project's share, there is nothing to say.
        yield from skipped(
            {
                name: f"{path}: {reason(answer)}"
                for name, answer in answers.items()
                if not speeds[name] and (isinstance(answer, Unknown) or answer.code != _NO_PLACE)
            }
        )
    yield from skipped(taken)
