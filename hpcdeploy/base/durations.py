"""Lengths of time, as people and schedulers write them."""

import re

UNLIMITED = 2**62


def parse(value: str) -> int:
    """In seconds. A ValueError is two sentences: what is wrong, then the remedy."""
    word = value.strip().lower()
    if word in ("unlimited", "infinite"):
        return UNLIMITED
    scale = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    part = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
    if re.fullmatch(f"(?:{part}){{1,4}}", word):
        total = round(
            sum(float(number) * scale[unit[0]] for number, unit in re.findall(part, word))
        )
    elif (
        re.fullmatch(r"[0-9]{1,9}(-[0-9]{1,9}|:[0-9]{1,2})(:[0-9]{1,2}){0,2}", word)
        and word.count(":") < 3
    ):
        numbers = [int(number) for number in re.split("[-:]", word)]
        # Slurm's forms: D-H[:M[:S]] counts from the left, and [H:]M:S from the right.
        units = "dhms" if "-" in word else "hms"[-len(numbers) :]
        total = sum(number * scale[unit] for number, unit in zip(numbers, units))
    else:
        raise ValueError(
            f"{value!r} is not a duration. "
            "Give a unit or a clock form, as 30m, 12:00:00 or 2-00:00:00."
        )
    if not total:
        raise ValueError("The duration is zero. Give a longer one, or `unlimited`.")
    return total


def clock(seconds: int) -> str:
    """In Slurm's form."""
    if seconds == UNLIMITED:
        return "UNLIMITED"
    days, rest = divmod(seconds, 86400)
    return f"{days}-{hours(rest)}" if days else hours(rest)


def hours(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def spoken(seconds: float) -> str:
    """For a sentence."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count)
