"""The prolog and epilog that hpcdeploy writes, beside the site's own."""

from hpcdeploy.components import desired_state
from tests.standins import write_programs
from tests.support import problem, run

SITE = """
    os: debian-12
    nodes: {h: {hosts: h1, roles: [controller, compute], cpus: 2}}
    scheduler: {settings: {Prolog: "%s/*prolog"}}
"""


def test_a_setting_that_also_names_our_prolog_does_not_make_it_call_itself(load, tmp_path):
    """As in a file that `init` made from hosts which hpcdeploy had deployed."""
    cluster = load(SITE % tmp_path)
    parts = desired_state(cluster, {}, cluster.hosts.values())
    (ours,) = [r for part in parts for r in part.resources if r.name.endswith("/job-prolog")]
    # The site's fails if it runs twice.
    write_programs(tmp_path, site_prolog=f"mkdir {tmp_path}/ran")
    (tmp_path / "job-prolog").write_bytes(ours.content.replace(b"/etc/slurm/health-check", b"true"))
    (tmp_path / "job-prolog").chmod(0o755)
    run(tmp_path / "job-prolog")
    assert (tmp_path / "ran").is_dir()


def test_a_sites_script_of_the_same_name_is_not_replaced_unasked(fake):
    site = fake()
    site.hosts["node1"].write("/etc/slurm/job-prolog", "#!/bin/sh\nmount /data\n")
    assert "/etc/slurm/job-prolog" in problem(site.apply("--yes", code=2), "adopt")["message"]
