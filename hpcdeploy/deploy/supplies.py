"""Gets onto the admin's machine what a plan sends to hosts."""

from hpcdeploy.base.problems import Failure, Problem
from hpcdeploy.deploy.changes import Plan
from hpcdeploy.envs import building, cache, locks
from hpcdeploy.images import delivery
from hpcdeploy.playbooks.tree import downloads, image_files
from hpcdeploy.spec.cluster import Cluster
from hpcdeploy.state.progress import Progress


def fetch(cluster: Cluster, plan: Plan, progress: Progress, stored: bool) -> list[Problem]:
    """Gives the warnings.

    The images of a `stored` state cannot be made again: their locks may be gone.
    """
    parts = [item.part for item in plan.pending]
    if needed := downloads(parts):
        if not stored and any(download.is_built for download in needed):
            locked = locks.for_use(cluster, locks.deployed(cluster), progress.say)
            building.for_downloads(cluster, locked, needed, progress)
        cache.fetch_aloud(needed, progress)
    if not stored:
        return delivery.prepare(cluster, image_files(parts), progress)
    if gone := [image.name for image in image_files(parts) if not delivery.cached(image).exists()]:
        message = (
            f"That version of the image {', '.join(gone)} is neither on the hosts nor in this "
            "machine's cache."
        )
        raise Failure(
            Problem(
                "image",
                message,
                "Check out the cluster file and the locks of that time, and apply.",
            )
        )
    return []
