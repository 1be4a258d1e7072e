"""A recipe's example workloads: small programs that users copy, and that `validate` runs."""

from pathlib import Path

from hpcdeploy.envs.readers import recipe
from hpcdeploy.spec.cluster import Cluster


def examples(cluster: Cluster, environment: str) -> list[Path]:
    base = recipe.of(cluster, environment)
    return list(base.examples) if base else []
