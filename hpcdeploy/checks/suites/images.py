"""Each placed image starts for an ordinary user, with the GPUs of its host, and one that was built
here computes.
"""

from collections.abc import Iterator
from functools import partial

from hpcdeploy.agent.health.result import Result, failed, passed, skipped
from hpcdeploy.agent.health.traits import Harm, Needs
from hpcdeploy.agent.probe.command import Output
from hpcdeploy.checks.engine.registry import check
from hpcdeploy.checks.engine.survey import Survey, has_gpus, reason
from hpcdeploy.checks.suites.environments import reinstalling, taken_hosts
from hpcdeploy.envs.request import request
from hpcdeploy.images import delivery
from hpcdeploy.spec.cluster import Cluster, Host

# What Apptainer says, and what to do about it.
_REMEDIES = {
    "GLIBC_": (
        "The libraries that --nv brings in need the host's glibc. "
        "Choose a base of the hosts' system."
    ),
    "/dev/fuse": "Load the fuse module, and let users open /dev/fuse.",
    "user namespace": "Allow user namespaces, or install the system's apptainer-suid.",
    "setgroups": "Allow user namespaces, or install the system's apptainer-suid.",
}


@check(
    "env.image",
    "Each image starts for an ordinary user, with `--nv` on hosts with GPUs. One that was built "
    "here also runs its smoke tests",
    needs=Needs.CLUSTER,
    harm=Harm.BREAKS_JOBS,
)
def images(survey: Survey) -> Iterator[Result]:
    cluster = survey.cluster
    for name in delivery.names(cluster):
        hosts = survey.among(delivery.hosts(cluster, name))
        taken = taken_hosts(survey)
        questions = {
            host.name: survey.as_user(host, _script(cluster, name, host), 300, f"image/{name}")
            for host in hosts
            if host.name not in taken
        }
        answers = survey.recorded(f"env.image {name}", questions)
        yield from survey.judge(answers, partial(judge_image, name))
        yield from skipped({host.name: taken[host.name] for host in hosts if host.name in taken})


def _script(cluster: Cluster, name: str, host: Host) -> str:
    assert cluster.spec.images
    image = f'{"--nv " * has_gpus(host)}"$HPCDEPLOY_IMAGE"'
    if not (built := cluster.spec.images.build.get(name)):
        # A stranger's own test may do anything.
        return f"apptainer --quiet exec {image} /bin/sh -c 'echo starts'"
    on_gpu = has_gpus(host) and request(cluster, built.environment).targets[0].cuda_families
    return f"apptainer --quiet test {image} {'cuda' if on_gpu else 'cpu'}"


def judge_image(name: str, host: Host, output: Output) -> Result:
    if not output.code and output.out.strip():
        return passed(f"{name}: {output.out.strip().splitlines()[-1]}.")
    otherwise = reinstalling(host, f"images/{name}")
    remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in output.err), otherwise)
    return failed(f"The image {name} does not work: {reason(output)}.", remedy=remedy)
