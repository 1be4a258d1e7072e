"""A recipe's framework may come as its makers' wheels, or from conda. Each way is a form."""

from dataclasses import replace

from hpcdeploy.envs.lockfile import Lock
from hpcdeploy.envs.readers.requirements import Pip
from hpcdeploy.envs.request import Request, Target, package_name


def forms(request: Request, target: Target) -> list[Request]:
    """Each for that target alone. Those with wheels come first, and conda's is the last."""
    from_conda = replace(request, targets=(target,))
    if not (wheels := request.wheels):
        return [from_conda]
    from hpcdeploy.envs import tags

    lines = wheels.cuda if target.cuda_families else wheels.cpu
    specs = [
        spec
        for spec in target.specs
        if not (request.is_from_recipe(spec) and package_name(spec) in wheels.replace)
    ]
    origins = dict.fromkeys(("python", "pip"), wheels.origin) | dict(request.origins)
    choices = [target.cuda_families]
    if any("{cuda}" in line for line in lines):
        choices = [(family,) for family in target.cuda_families]
    found = []
    for families in choices:
        own = Pip()
        for line in lines:
            own.add(line.replace("{cuda}", "".join(map(str, families))), wheels.origin.place)
        if not own.requirements or not tags.applying(own.requirements[0], target, "3.12"):
            continue
        narrowed = replace(
            target, cuda_families=families, specs=tuple(dict.fromkeys([*specs, "python", "pip"]))
        )
        found.append(
            replace(
                request,
                targets=(narrowed,),
                origins=origins,
                pip=replace(request.pip, requirements=request.pip.requirements + own.requirements),
                replaced_framework=wheels.replace[0],
            )
        )
    return [*found, from_conda]


def of_lock(choices: list[Request], lock: Lock) -> Request | None:
    """The form that a lock was solved in."""
    if not (wheels := choices[0].wheels):
        return choices[0]
    platform = choices[0].targets[0].platform
    conda = {entry.name: entry.version for entry in lock.packages(platform)}
    replaced = map(package_name, lock.adjustments(platform).replaced)
    if wheels.replace[0] in (*conda, *replaced):
        return choices[-1]
    if wheels.framework not in (entry.name for entry in lock.wheels(platform)):
        return None
    family = int(conda.get("cuda-version", "0").partition(".")[0])
    return next((form for form in choices if family in form.targets[0].cuda_families), choices[0])
