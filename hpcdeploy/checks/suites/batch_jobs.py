"""Test jobs for the schedulers that have no srun.

Each leaves its report in /tmp on its host, where it is fetched.
"""

import secrets
import shlex
from collections.abc import Sequence

from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.spec.cluster import Host

_SECONDS = 60


def run_everywhere(
    survey: Survey, submit: Host, partition: str, hosts: Sequence[str], report: str
) -> tuple[dict[str, str], dict[str, str]]:
    """What `report` printed on each host, and why it did not run on the others.

    It finds the host's name in $NODE.
    """
    cluster = survey.cluster
    file = f"/tmp/hpcdeploy-check-{secrets.token_hex(8)}"
    scheduler = survey.scheduler

    def start(host: str) -> str:
        job = shlex.quote(f"export NODE={host}; set -C; {report} > {file}")
        submit_to = scheduler.test_job(partition, host)
        return scheduler.command(
            f"printf '%s\\n' {job} | {submit_to} -N hpcdeploy-check -S /bin/sh -o /dev/null"
        )

    answers = survey.ask_many(
        {submit.name: [survey.as_user(submit, start(host), 30) for host in hosts]}
    )[submit.name]
    ids = {host: text_of(answer).strip() for host, answer in zip(hosts, answers, strict=True)}
    failed = {
        host: reason(answer) for host, answer in zip(hosts, answers, strict=True) if not ids[host]
    }
    fetch = (
        f"for try in $(seq {_SECONDS * 4}); do [ -s {file} ] && break; sleep 0.25; done; "
        f"cat {file}; rm {file}"
    )
    fetches = {
        host: survey.as_user(cluster.hosts[host], fetch, _SECONDS + 30)
        for host in hosts
        if ids[host]
    }
    said = {host: text_of(answer) for host, answer in survey.ask(fetches).items()}
    failed |= {
        host: f"it did not run within {_SECONDS} s" for host, text in said.items() if not text
    }
    if stuck := [ids[host] for host, text in said.items() if not text]:
        survey.ask(
            {
                submit.name: survey.as_user(
                    submit, scheduler.command(shlex.join(["qdel", *stuck])), 60
                )
            }
        )
    if own := [ids[host] for host, text in said.items() if text]:
        # The next checks use only idle hosts, and a scheduler takes a moment to see that a job has
        # ended.
        listed = (
            "qstat 2>/dev/null | grep -qE '^ "
            f"*({'|'.join(job.partition('.')[0] for job in own)})[ .]'"
        )
        linger = f"for try in $(seq 60); do {listed} || break; sleep 0.25; done"
        survey.ask({submit.name: survey.as_user(submit, scheduler.command(linger), 60)})
    return said, failed
