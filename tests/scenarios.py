"""Stories of healing that must end alike on the simulated cluster and on the lab's real Slurm.

Each takes a driver of one or the other, and leaves every node in service.
"""

import contextlib

INTERVAL = 10
SLURMD_TIMEOUT = 30
NODES = ["node1", "node2", "node3"]
CLUSTER = f"""\
version: 1
name: healing
os: debian-13
connection: lab
networks:
  cluster: {{subnet: 10.77.0.0/24}}
nodes:
  head: {{hosts: head1, roles: [controller, login], addresses: {{cluster: 10.77.0.1}}}}
  gpu:
    hosts: node[1-3]
    addresses: {{cluster: 10.77.0.10 + n}}
    cpus: 2
    memory: 4GiB
    gpus: {{model: l40s, count: 2}}
storage:
  home: {{kind: external, path: /home}}
users:
  ada: {{uid: 2001}}
scheduler:
  health_check: {INTERVAL}s
  settings:
    SlurmdTimeout: {SLURMD_TIMEOUT}
    # A job that goes back into the queue waits this long.
    AuthInfo: cred_expire=20
healing: {{max_out: 1, load_test: off}}
"""
SCENARIOS = []


def scenario(story):
    SCENARIOS.append(story)
    return story


def faults(cluster):
    listed = cluster.run("status", code=None)["nodes"]
    return {n["host"]: sorted(f["check"] for f in n["faults"]) for n in listed if n["faults"]}


def story(cluster, node):
    return [(e["event"], e["check"]) for e in cluster.run("node history", node)["events"]]


def codes(document):
    return [problem["code"] for problem in document["problems"] if problem["severity"] == "error"]


def until_out(cluster, *nodes):
    cluster.until(lambda: cluster.reasons().keys() == set(nodes))


def until_recorded(cluster, node, check):
    cluster.until(lambda: ("failed", check) in story(cluster, node))


@contextlib.contextmanager
def healing_with(cluster, old, new):
    cluster.apply((old, new))
    yield
    cluster.apply((new, old))


@scenario
def a_node_leaves_for_a_fault_and_returns_when_it_is_mended(cluster):
    cluster.fault("gpu-ecc", "node2")
    until_recorded(cluster, "node2", "gpu.ecc")
    assert cluster.reasons()["node2"].startswith("gpu.ecc (hpcdeploy): ")
    assert faults(cluster) == {"node2": ["gpu.ecc"]}
    assert codes(cluster.run("node resume", "node2", code=1)) == ["not-resumed"]
    cluster.mend("gpu-ecc", "node2")
    until_out(cluster)
    assert story(cluster, "node2") == [(e, "gpu.ecc") for e in ("failed", "drained", "resumed")]


@scenario
def a_second_fault_keeps_a_node_out_when_the_first_is_mended(cluster):
    cluster.fault("disk-full", "node1")
    until_out(cluster, "node1")
    cluster.fault("gpu-xid", "node1")
    until_recorded(cluster, "node1", "gpu.xid")
    cluster.mend("disk-full", "node1")
    cluster.until(lambda: cluster.reasons()["node1"].startswith("gpu.xid"))
    assert faults(cluster) == {"node1": ["gpu.xid"]}
    cluster.mend("gpu-xid", "node1")
    until_out(cluster)


@scenario
def jobs_wait_while_no_node_has_its_file_system(cluster):
    for node in NODES:
        cluster.fault("mount-lost", node)
    jobs = [cluster.submit(1) for _ in range(6)]
    until_out(cluster, *NODES)
    cluster.wait(INTERVAL)
    listed = cluster.run("status", code=1)["nodes"]
    assert len({fault["incident"] for node in listed for fault in node["faults"]} - {None}) == 1
    assert {cluster.job(job)[0] for job in jobs} == {"PENDING"}
    for node in NODES:
        cluster.mend("mount-lost", node)
    cluster.until(lambda: {cluster.job(job)[0] for job in jobs} == {"COMPLETED"})
    until_out(cluster)


@scenario
def heat_everywhere_drains_one_node_and_shows_the_rest(cluster):
    for node in NODES:
        cluster.fault("gpu-hot", node)
    cluster.until(lambda: len(faults(cluster)) == 3 and cluster.reasons())
    status = cluster.run("status", code=1)
    assert (len(cluster.reasons()), len(status["brake"]["held"])) == (1, 2)
    job = cluster.submit(1)
    cluster.until(lambda: cluster.job(job)[0] == "COMPLETED")
    for node in NODES:
        cluster.mend("gpu-hot", node)
    cluster.until(lambda: not faults(cluster) and not cluster.reasons())


@scenario
def a_hold_outlasts_a_fault_and_what_slurm_writes_over_it(cluster):
    cluster.run("node drain", "node1", "--reason", "new fan")
    cluster.scontrol("NodeName=node2", "State=DRAIN", "Reason=new cable")
    cluster.fault("gpu-ecc", "node1")
    until_recorded(cluster, "node1", "gpu.ecc")
    cluster.scontrol("NodeName=node[1-3]", "State=DRAIN", "Reason=Kill task failed")
    cluster.mend("gpu-ecc", "node1")
    cluster.until(lambda: cluster.reasons() == {"node1": "new fan", "node2": "new cable"})
    cluster.until(lambda: not faults(cluster))
    cluster.scontrol("NodeName=node2", "State=RESUME")
    cluster.until(lambda: ("resumed", None) in story(cluster, "node2"))
    assert cluster.run("node resume", "gpu")["resumed"] == ["node1"]
    assert cluster.reasons() == {}


@scenario
def a_broken_node_that_is_resumed_with_scontrol_leaves_again(cluster):
    cluster.fault("gpu-lost", "node3")
    until_recorded(cluster, "node3", "gpu.count")
    cluster.scontrol("NodeName=node3", "State=RESUME")
    job = cluster.submit(1, "node3")
    until_out(cluster, "node3")
    cluster.wait(INTERVAL)
    assert (list(cluster.reasons()), cluster.job(job)[0]) == (["node3"], "PENDING")
    cluster.mend("gpu-lost", "node3")
    cluster.until(lambda: cluster.job(job) == ("COMPLETED", "node3"))


@scenario
def a_stopped_healer_is_an_alert_and_a_broken_node_still_leaves(cluster):
    cluster.systemctl("head1", "stop", "hpcdeploy-heal.timer")
    cluster.fault("gpu-ecc", "node1")
    until_out(cluster, "node1")
    assert codes(cluster.run("status", code=1)) == ["healer-stopped"]
    assert faults(cluster) == {"node1": ["gpu.ecc"]}
    cluster.mend("gpu-ecc", "node1")
    cluster.systemctl("head1", "start", "hpcdeploy-heal.timer")
    until_out(cluster)
    cluster.run("status")


@scenario
def a_dead_slurmd_takes_its_node_out_until_it_runs(cluster):
    cluster.systemctl("node2", "stop", "slurmd")
    cluster.until(lambda: "scheduler.nodes" in faults(cluster).get("node2", ()))
    until_out(cluster, "node2")
    assert codes(cluster.run("node resume", "node2", code=1)) == ["not-resumed"]
    cluster.systemctl("node2", "start", "slurmd")
    until_out(cluster)


@scenario
def a_node_that_fails_thrice_stays_out_but_not_for_a_full_disk(cluster):
    cluster.wait_out_the_boot()
    for round in range(3):
        cluster.fault("mount-lost", "node1")
        cluster.fault("disk-full", "node2")
        for node in ("node1", "node2"):
            cluster.until(lambda n=node, r=round: len(story(cluster, n)) == 3 * r + 2)
        cluster.mend("mount-lost", "node1")
        cluster.mend("disk-full", "node2")
        cluster.until(lambda: faults(cluster) in ({}, {"node1": ["host.faults"]}))
        cluster.until(lambda r=round: len(story(cluster, "node2")) == 3 * r + 3)
    assert cluster.run("status")["repeat_offenders"] == list(cluster.reasons()) == ["node1"]
    assert cluster.run("node resume", "node1")["resumed"] == ["node1"]


@scenario
def a_slow_gpu_is_found_by_a_load_test_and_proved_by_another(cluster):
    cluster.fault("gpu-slow", "node2")
    with healing_with(cluster, "load_test: off", "load_test: 1d"):
        until_out(cluster, "node2")
        assert cluster.reasons()["node2"].startswith("gpu.speed (hpcdeploy): GPU 1 multiplies")
        assert codes(cluster.run("node resume", "node2", code=1)) == ["not-resumed"]
        cluster.mend("gpu-slow", "node2")
        assert cluster.run("node resume", "node2")["resumed"] == ["node2"]


@scenario
def a_node_that_a_run_works_on_cannot_be_resumed_and_keeps_its_fault(cluster):
    job = cluster.submit(3600, "node3")
    cluster.until(lambda: cluster.job(job)[0] == "RUNNING")
    cluster.fault("gpu-hot", "node3")
    until_recorded(cluster, "node3", "gpu.throttle")

    def meanwhile():
        assert codes(cluster.run("node resume", "node3", "--force", code=1)) == ["claimed"]

    stopped = cluster.while_waiting(meanwhile, "node reboot", "node3", "--yes", "--wait", "20s")
    assert (codes(stopped), cluster.job(job)[0]) == (["jobs-running"], "RUNNING")
    cluster.cancel(job)
    assert cluster.run("node reboot", "node3", "--yes")["rebooted"] == ["node3"]
    assert cluster.reasons()["node3"].startswith("gpu.throttle")
    cluster.mend("gpu-hot", "node3")
    until_out(cluster)


@scenario
def a_node_that_crashed_takes_no_job_until_it_has_passed(cluster):
    # A container has its machine's boot time, so only its missing slurmd tells of the crash.
    with cluster.slow_boots(2 * SLURMD_TIMEOUT):
        cluster.crash("node1")
        until_out(cluster, "node1")
        cluster.until(lambda: "resumed" in dict(story(cluster, "node1")))
    assert [event for event, _ in story(cluster, "node1")] == ["failed", "drained", "resumed"]


@scenario
def an_xid_gets_one_reboot(cluster):
    with healing_with(cluster, "max_out: 1", "reboot: true, max_out: 1"):
        cluster.fault("gpu-xid", "node2")
        cluster.until(lambda: ("resumed", "gpu.xid") in story(cluster, "node2"))
    told = [event for event, check in story(cluster, "node2") if check == "gpu.xid"]
    assert told == ["failed", "drained", "rebooted", "resumed"]
    cluster.mend("gpu-xid", "node2")


@scenario
def a_rolling_reboot_outlasts_nodes_that_slurm_gives_up_on(cluster):
    seen = set()
    with cluster.slow_boots(2 * SLURMD_TIMEOUT), cluster.noting_reasons(seen):
        done = cluster.run("node reboot", "gpu", "--yes", "--batch", "2")
    assert "hpcdeploy is rebooting it : Not responding" in seen
    assert (done["rebooted"], done["problems"], cluster.reasons()) == (NODES, [], {})
