"""A credential from one host is accepted on the others.

Equal key files do not prove it: munged reads its key once.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from hpcdeploy.agent.health.result import Result, failed, folded, not_judged, passed
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Run
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, reason, text_of
from hpcdeploy.remote.ask import Unknown
from hpcdeploy.schedulers.slurm import conf as slurm_conf

_REMEDIES = {
    "Invalid credential": (
        "Its key differs, or munged was not restarted after the key changed. Run `apply`."
    ),
    "Expired": "Look at `host.clock`.",
    "Rewound": "Look at `host.clock`.",
}


@dataclass
class Exchange:
    source: str
    # What each host said to the credential, which is not kept. Empty where it was accepted.
    errors: dict[str, str]


@check(
    "scheduler.munge",
    "A credential from the controller is accepted on the host",
    needs=Needs.PEER,
    harm=Harm.BREAKS_JOBS,
    early=True,
)
def munge(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    if not cluster.controller or "auth/slurm" in slurm_conf.setting(cluster, "AuthType"):
        return
    hosts = [
        host.name for host in survey.among(cluster.with_role("controller", "login", "compute"))
    ]
    controller = cluster.controller.name
    # Made by nobody, so that it is worth nothing to whoever sees it in a list of processes.
    user = "nobody" if cluster.spec.become else None

    def gather() -> Exchange:
        errors: dict[str, str] = {}
        for source in [
            name for name in dict.fromkeys([controller, *hosts]) if name in survey.machines
        ][:3]:
            made = survey.ask({source: Run("munge --no-input", user=user)})[source]
            if credential := text_of(made).strip():
                decode = Run(f"echo {shlex.quote(credential)} | unmunge --no-output", user=user)
                answers = survey.ask({name: decode for name in hosts if name not in errors})
                return Exchange(
                    source,
                    {
                        h: reason(a) if isinstance(a, Unknown) or a.code else ""
                        for h, a in answers.items()
                    }
                    | errors,
                )
            errors[source] = reason(made)
        return Exchange("", errors)

    results = (
        judge_exchange(survey.evidence.keep("scheduler.munge", Exchange, gather)) if hosts else {}
    )
    survey.unfit |= {
        host: "munge fails there" for host, result in results.items() if result.status == "fail"
    }
    yield from folded(results)


def judge_exchange(exchange: Exchange) -> dict[str, Result]:
    source = exchange.source
    errors = exchange.errors
    others = [error for host, error in errors.items() if host != source]
    if len(others) > 1 and all(any(cue in error for cue in _REMEDIES) for error in others):
        # When no one accepts it, it is the credential that is wrong.
        untested = not_judged(f"Not tested: the credential from {source} is bad.")
        refused = f"no other host accepts its credentials ({others[0].rpartition(': ')[2]})"
        return dict.fromkeys(errors, untested) | _verdicts(source, {source: refused})
    return _verdicts(source, errors)


def _verdicts(source: str, errors: dict[str, str]) -> dict[str, Result]:
    return {
        host: failed(
            f"munge fails: {error.rpartition('Error: ')[2]}.",
            remedy=next(
                (r for cue, r in _REMEDIES.items() if cue in error),
                "Look at `systemctl status munge` there.",
            ),
        )
        if error
        else passed(f"A credential from {source} is accepted.")
        for host, error in errors.items()
    }
