"""Explains a failed solve by the fewest requests that fail together, and names the key to change."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from hpcdeploy.agent.problems import Problem
from hpcdeploy.envs.audit import Fault
from hpcdeploy.envs.request import Request, Target, package_name

# Takes specs and constraints. Gives the solver's explanation if they cannot be met.
Attempt = Callable[[Sequence[str], Sequence[str]], Awaitable[str | None]]


async def explain(
    request: Request, target: Target, rules: Mapping[str, Fault], fails: Attempt
) -> Problem:
    specs, constraints = list(target.specs), list(rules)
    said = await fails(specs, constraints) or ""
    # What still fails without an item did not need it. Each step is one solve, on records that are
    # loaded already.
    for items in (constraints, specs):
        for item in list(items):
            index = items.index(item)
            del items[index]
            if shorter := await fails(specs, constraints):
                said = shorter
            else:
                items.insert(index, item)

    origin = request.origins[specs[-1]] if specs else request.origin
    named = " and ".join(f"{spec!r} ({request.origins[spec]})" for spec in specs) or "CUDA"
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
        keys = dict.fromkeys(str(request.origins[spec]) for spec in reversed(specs))
        other = " Or check `cuda` and `nvidia.driver`." if "cuda" in said and bool(families) else ""
        remedy = f"Change {' or '.join(keys) or origin}.{other}"
    return origin.problem("unsolvable", f"{lead}.\n{said}", remedy)
