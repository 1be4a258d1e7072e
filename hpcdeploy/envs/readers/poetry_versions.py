"""Poetry's way to write a range of versions."""

import re

from packaging.specifiers import SpecifierSet

_TERM = re.compile(r"\s*(\^|~=|~|[<>=!]=|[<>=])?\s*([0-9]+(?:\.[0-9]+)*)(\.\*)?\s*,?")


def specifiers(typed: str) -> SpecifierSet:
    """The same range as pip writes it. Raises ValueError where pip has no form, as for `||`."""
    if typed.strip() == "*":
        return SpecifierSet()
    if _TERM.sub("", typed):
        raise ValueError(typed)
    return SpecifierSet(",".join(_term(*parts) for parts in _TERM.findall(typed)))


def _term(operator: str, version: str, wildcard: str) -> str:
    numbers = [int(number) for number in version.split(".")]
    if operator == "^":
        # The first number that is not zero stays.
        kept = next((at + 1 for at, number in enumerate(numbers) if number), len(numbers))
    elif operator == "~":
        kept = min(len(numbers), 2)
    elif operator in ("", "="):
        return f"=={version}{wildcard or ('.*' if len(numbers) < 3 else '')}"
    else:
        return f"{operator}{version}{wildcard}"
    above = [*numbers[: kept - 1], numbers[kept - 1] + 1]
    return f">={version},<{'.'.join(map(str, above))}"
