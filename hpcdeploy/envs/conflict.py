"""Explains a failed solve by the fewest requests that fail together, and names the key to change."""

import re
from collections.abc import Callable, Mapping, Sequence

from hpcdeploy.base.problems import Problem
from hpcdeploy.envs.audit import Fault
from hpcdeploy.envs.request import Request, Target, package_name

_LINES_SHOWN = 12


def fewest(items: list[str], fails: Callable[[Sequence[str]], str | None]) -> tuple[list[str], str]:
    """Specs that fail together and no longer without any one of them, and the solver's reasons."""
    if not (said := fails(items)):
        return [], ""
    # The solver's reasons name the culprits, among others. Starting from those saves most solves.
    for pattern in (r"(?m)(?:of: |^[├└]─ )([\w.-]+) ", r"[\w.-]+"):
        mentioned = set(re.findall(pattern, said))
        named = [item for item in items if package_name(item) in mentioned]
        if shorter := fails(named):
            items, said = named, shorter
            break
    for item in list(items):
        others = [other for other in items if other != item]
        if shorter := fails(others):
            items, said = others, shorter
    return items, _shortened(said)


def _shortened(said: str) -> str:
    reasons = re.split(r"\n(?=With CUDA)", said)
    return "\n".join(
        line[:160] for reason in reasons for line in reason.splitlines()[:_LINES_SHOWN]
    )


def explain(
    request: Request,
    target: Target,
    asked: Sequence[str],
    rules: Mapping[str, Fault],
    fails: Callable[[Sequence[str], Sequence[str]], str | None],
) -> Problem:
    """`fails` takes specs and constraints, and gives the solver's reasons if they cannot be met."""
    # Without the rules first: one is blamed only for a request that could be met but for it.
    binding = [] if fails(asked, []) else list(rules)
    specs, said = fewest(list(asked), lambda specs: fails(specs, binding))
    constraints = fewest(binding, lambda constraints: fails(specs, constraints))[0]

    origin = request.origins.get(specs[-1], request.origin) if specs else request.origin
    named = " and ".join(map(request.label, specs)) or "CUDA"
    families = " or ".join(map(str, target.cuda_families))
    lead = f"{named} cannot be installed{' together' if len(specs) > 1 else ''}"
    lead += f" for {f'CUDA {families}' if families else 'the CPU'} on {target.platform}"
    lead += "".join(f", since {rules[rule].what}" for rule in constraints[:1])
    if constraints:
        remedy = f"Change {origin}. {rules[constraints[0]].remedy}"
    elif "__glibc" in said:
        remedy = (
            f"It needs a newer glibc than the hosts' {target.glibc}. "
            f"Change {origin}, or check `os`."
        )
    elif "__cuda" in said and not families:
        remedy = (
            f"It needs a GPU. Change {origin}, give the environment `nodes` with GPUs, "
            'or set `cuda: "12.9"`.'
        )
    elif len(specs) == 1 and f"No candidates were found for {package_name(specs[0])} " in said:
        remedy = (
            f"Check the name and version in {origin}, and the channels: "
            f"{', '.join(request.channels)}."
        )
    else:
        keys = dict.fromkeys(str(request.origins.get(spec, origin)) for spec in reversed(specs))
        other = " Or check `cuda` and `nvidia.driver`." if "cuda" in said and families else ""
        remedy = f"Change {' or '.join(keys) or origin}.{other}"
    return origin.problem("unsolvable", f"{lead}.\n{said}", remedy)
