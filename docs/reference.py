"""Prints reference.md from the models. `make docs` runs it."""

from typing import Any

from hpcdeploy.spec.models import json_schema

SCHEMA = json_schema()


def models_in(node: Any) -> list[str]:
    if isinstance(node, dict):
        return (
            [node["$ref"].rpartition("/")[2]] if "$ref" in node else models_in(list(node.values()))
        )
    return [name for item in node for name in models_in(item)] if isinstance(node, list) else []


def choices_in(node: dict[str, Any]) -> list[str]:
    return node.get("enum") or next(
        (found for part in node.get("anyOf", []) if (found := choices_in(part))), []
    )


def shown(default: Any) -> str:
    if default in (None, [], {}):
        return ""
    return f"`{', '.join(default) if isinstance(default, list) else str(default).lower()}`"


def section(path: str, model: dict[str, Any], seen: dict[str, str]) -> str:
    lines = [f"## {f'`{path}`' if path else 'Top level'}", "", model["description"], ""]
    lines += ["| Key | Default | Meaning |", "|---|---|---|"]
    below = []
    for key, field in model["properties"].items():
        is_override = field["description"].startswith("Overrides the cluster's")
        choices = ", ".join(f"`{choice}`" for choice in choices_in(field) if not is_override)
        meaning = field["description"] + (f" Choices: {choices}." if choices else "")
        default = "required" if key in model.get("required", ()) else shown(field.get("default"))
        lines.append(f"| `{key}` | {default} | {meaning} |")
        for name in models_in(field)[:1]:
            named = "additionalProperties" in field or "patternProperties" in field
            below.append((name, f"{path}.{key}{'.NAME' * named}".lstrip(".")))
    fresh = [(name, place) for name, place in below if seen.setdefault(name, place) == place]
    return "\n\n".join(
        ["\n".join(lines), *(section(place, SCHEMA["$defs"][name], seen) for name, place in fresh)]
    )


print(
    "# Reference\n\n"
    "Every key of [the cluster file](cluster-file.md). `make docs` generates this page.\n"
)
print(section("", SCHEMA, {}))
