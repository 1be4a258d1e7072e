"""Explains a failed solve by the fewest requests that fail together, and names the key to change."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from hpcdeploy.base.problems import Problem
from hpcdeploy.envs.audit import Fault
from hpcdeploy.envs.request import Request, Target, package_name

_LINES_SHOWN = 20
_VERSIONS_SHOWN = 3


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


def _suspects(specs: Sequence[str], said: str) -> list[str]:
    """The last spec of each package that the solver's reasons name, which is the user's own."""
    mentioned = set(re.findall(r"[\w.-]+", said))
    last = {package_name(spec): spec for spec in specs}
    return [spec for spec in specs if spec in last.values() and package_name(spec) in mentioned]


def _shortened(said: str) -> str:
    """Without long lists of versions, and without the middle of a long reason: its end has the cause."""
    many = rf"((?:[\w.!+]+ \| ){{{_VERSIONS_SHOWN}}})(?:[\w.!+]+ \| )+"
    kept: list[str] = []
    for reason in re.split(r"\n(?=With CUDA)", re.sub(many, r"\1... | ", said)):
        lines = [line for line, _ in groupby(reason.splitlines())]
        if len(lines) > _LINES_SHOWN:
            lines[_LINES_SHOWN // 2 : -_LINES_SHOWN // 2] = ["..."]
        kept += lines
    return "\n".join(kept)


def explain(
    request: Request,
    target: Target,
    asked: Sequence[str],
    rules: Mapping[str, Fault],
    fails: Callable[[Sequence[str], Sequence[str]], str | None],
    needs: Callable[[str], Sequence[str]],
    solves_for: Callable[[Sequence[str], int], bool],
) -> Problem:
    """`fails` takes specs and constraints, and gives the solver's reasons if they cannot be met.

    `needs` gives the dependencies of a spec's newest build. `solves_for` tries another CUDA.
    """
    # A few specs are solved sooner than all, and mostly fail as all do.
    suspects = _suspects(asked, fails(asked, list(rules)) or "")
    if not fails(suspects, []):
        suspects = list(asked)
    # Without the rules first: one is blamed only for a request that could be met but for it.
    binding = [] if fails(suspects, []) else list(rules)
    specs, said = fewest(suspects, lambda specs: fails(specs, binding))
    constraints = fewest(binding, lambda constraints: fails(specs, constraints))[0]

    origin = request.origins.get(specs[-1], request.origin) if specs else request.origin
    named = " and ".join(map(request.label, specs)) or "CUDA"
    families = " or ".join(map(str, target.cuda_families))
    lead = f"{named} cannot be installed{' together' if len(specs) > 1 else ''}"
    lead += f" for {f'CUDA {families}' if families else 'the CPU'} on {target.platform}"
    if constraints:
        # The rules for the GPUs come last. The solver's reasons would only quote the rule.
        rule = rules[constraints[-1]]
        remedy = f"Change {origin}. {rule.remedy}"
        return origin.problem("unsolvable", f"{lead}, since {rule.what}.", remedy)
    reasons = f"\n{said}"
    if len(specs) == 1 and "\n...\n" in said:
        unmet, shorter = fewest(list(needs(specs[0])), lambda specs: fails(specs, []))
        if unmet:
            lead += f". Its newest build needs {' and '.join(map(repr, unmet))}"
            lead += f", which the channels lack{' together' if len(unmet) > 1 else ''}"
            said, reasons = shorter, ""
    if "__glibc" in said:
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
        remedy = f"Change {' or '.join(keys) or origin}."
        if own := [spec for spec in specs if _is_own_package(request, spec)]:
            remedy += f" If PyPI has {package_name(own[-1])}, move it to `pip`."
        for family, (why, cure) in target.obstacles.items():
            if families and solves_for(specs, family):
                remedy += f" {why} {cure}"
    return origin.problem("unsolvable", f"{lead}.{reasons}", remedy)


def _is_own_package(request: Request, spec: str) -> bool:
    is_ours = re.fullmatch("python|pip|cuda-version", package_name(spec))
    return spec in request.origins and not request.is_from_recipe(spec) and not is_ours
