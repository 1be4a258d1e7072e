"""What each scheduler is told, and what it cannot be."""

import copy

import pytest

from hpcdeploy.agent.schedulers.settings.engine import Reconciler, Store
from hpcdeploy.agent.schedulers.slurm import Slurm, read_status
from hpcdeploy.base.problems import Failure
from hpcdeploy.components import desired_state
from hpcdeploy.maintenance import drains
from hpcdeploy.schedulers.gridengine import conf as gridengine_conf
from hpcdeploy.schedulers.pbs import conf as pbs_conf
from hpcdeploy.schedulers.slurm import accounts as slurm_accounts
from hpcdeploy.schedulers.slurm import changes as slurm_changes
from hpcdeploy.schedulers.slurm import conf as slurm_conf

NODES = """\
os: debian-12
nodes:
  head: {hosts: h1, roles: [controller, login]}
  gpu: {hosts: 'g[1-2]', cpus: 16, gpus: {model: a10, count: 2}}
"""
TWO = NODES.replace("hosts: h1", "hosts: 'h[1-2]'")
HOME = "storage: {home: {kind: external, path: /home}}\n"
BOTH = "storage: {home: {kind: external, path: /home}, apps: {kind: external, path: /apps}}\n"


@pytest.mark.parametrize(
    ("text", "path", "said"),
    [
        (
            NODES + "scheduler: {kind: gridengine, accounts: {a: {}}}",
            "scheduler.accounts",
            "Grid Engine cannot",
        ),
        (
            NODES + "scheduler: {kind: pbs, accounting: true}",
            "scheduler.accounting",
            "PBS cannot",
        ),
        (NODES + "scheduler: {kind: pbs, cgroups: true}", "scheduler.cgroups", "cgroups"),
        (
            NODES + "scheduler: {kind: pbs, partitions: {a: {preempt: cancel}}}",
            "scheduler.partitions.a.preempt",
            "pre",
        ),
        (
            NODES + "scheduler: {kind: gridengine, partitions: {a: {priority: 1}}}",
            "scheduler.partitions.a.priority",
            "q",
        ),
        (
            NODES + "scheduler: {kind: gridengine, partitions: {all: {}}}",
            "scheduler.partitions.all",
            "refuses",
        ),
        (
            NODES + "scheduler: {kind: pbs, partitions: {a234567890123456: {}}}",
            "scheduler.partitions.a234567890123456",
            "15",
        ),
        (
            NODES + "scheduler: {kind: gridengine, settings: {qname: a}}",
            "scheduler.settings.qname",
            "itself",
        ),
        (
            NODES.replace("count: 2", "type: a") + "scheduler: {kind: pbs}",
            "nodes.gpu.gpus",
            "types of GPU",
        ),
        (
            NODES.replace("debian-12", "rocky-9") + "scheduler: {kind: gridengine}",
            "os",
            "has no Grid Engine",
        ),
        (TWO + "scheduler: {kind: pbs}", "nodes.head.roles", "a second controller"),
        (TWO + "scheduler: {}", "nodes.head.roles", "shared storage"),
        (TWO + BOTH + "scheduler: {}", "nodes.head.roles", "StateSaveLocation"),
        (
            TWO + HOME + "scheduler: {settings: {StateSaveLocation: /var/s}}",
            "scheduler.settings.StateSaveLocation",
            "h[1-2]",
        ),
        (NODES + "scheduler: {packages: pbs}", "scheduler.packages", "scheduler.version"),
        (
            NODES + "scheduler: {partitions: {a: {preempt: cancel}}}",
            "scheduler.partitions.a.preempt",
            "higher",
        ),
        (
            NODES + "scheduler: {accounts: {a: {parent: a}}}",
            "scheduler.accounts.a.parent",
            "part of itself",
        ),
        (
            NODES + "scheduler: {accounts: {lab: {}, a: {parent: lap}}}",
            "scheduler.accounts.a.parent",
            "'lab'",
        ),
        (NODES + "scheduler: {accounts: {a: {qos: fast}}}", "scheduler.accounts.a.qos", "No QoS"),
        (
            NODES + "scheduler: {accounts: {a: {}, A: {}}}",
            "scheduler.accounts.A",
            "reads this as a",
        ),
        (NODES + "scheduler: {accounts: {root: {}}}", "scheduler.accounts.root", "root account"),
        (
            NODES + "scheduler: {accounting: false, accounts: {a: {}}}",
            "scheduler.accounting",
            "need accounting",
        ),
    ],
)
def test_what_a_scheduler_cannot_express_is_an_error_with_its_line(errors, text, path, said):
    (found,) = errors(text)
    assert (found.path, bool(found.line), said in f"{found.message} {found.remedy}") == (
        path,
        True,
        True,
    )


def test_a_scheduler_that_is_only_described_may_have_anything(load):
    assert load(TWO + "manage: []\nscheduler: {kind: pbs, accounts: {a: {}}}").scheduler == "pbs"


def test_controllers_keep_their_state_with_the_prefix_and_a_change_of_either_is_a_restart(load):
    text = slurm_conf.files(load(TWO + BOTH + "software: {prefix: /apps/x}\nscheduler: {}"))[
        "slurm.conf"
    ]
    assert "SlurmctldHost=h1(h1)\nSlurmctldHost=h2(h2)\n" in text
    assert "StateSaveLocation=/apps/.slurm-test\n" in text
    for name in ("h1(h1)", "h2(h2)"):
        old, new = slurm_changes.read(text), slurm_changes.read(text.replace(name, "h3(h3)"))
        assert not slurm_changes.takes_reconfigure(old, new, "24.11")


def test_every_declared_user_may_submit_and_parents_come_before_their_parts(load):
    users = "users: {ada: {uid: 2001, account: B}, lin: {uid: 2002}, sam: {uid: 2003}}\n"
    accounts = "{z: {max_time: 90s, users: [ada, lin, guest]}, B: {parent: z, max_gpus: 3}}"
    objects = slurm_accounts.objects(load(f"{NODES}{users}scheduler: {{accounts: {accounts}}}"))
    assert [name for name in objects if name.startswith("account")] == [
        "account z",
        "account users",
        "account b",
    ]
    assert (objects["account z"]["MaxWall"], objects["account b"]["GrpTRES:gres/gpu"]) == (
        "00:02:00",
        "3",
    )
    defaults = {
        name[5:]: own["DefaultAccount"] for name, own in objects.items() if name.startswith("user ")
    }
    assert defaults == {"ada": "b", "guest": "z", "lin": "z", "sam": "users"}


def test_a_sites_own_slurmdbd_is_used_and_its_own_slurmdbd_conf_goes_to_one_host_unseen(
    load, tmp_path
):
    def resources(settings):
        cluster = load(f"{NODES}scheduler: {{accounts: {{a: {{}}}}, {settings}}}")
        return [
            (part.host, r)
            for part in desired_state(cluster, {}, cluster.hosts.values())
            for r in part.resources
        ]

    names = {resource.id for _, resource in resources("settings: {AccountingStorageHost: db}")}
    assert ("command:accounts" in names, "service:slurmdbd" in names) == (True, False)
    (tmp_path / "slurmdbd.conf").write_text("StoragePass=swordfish\n")
    found = [
        (h, r.mode, r.private)
        for h, r in resources("files: slurmdbd.conf")
        if "swordfish" in repr(r)
    ]
    assert found == [("h1", 0o600, True)]


def test_native_keys_reach_the_other_schedulers_over_the_generated_ones(load):
    nodes = NODES.replace("cpus: 16", "cpus: 16, settings: {complex_values: 'gpu=1,h_vmem=8G'}")
    own = (
        "settings: {sched.flush_submit_sec: '', min_uid: 5}, partitions: {a: {max_time: 2d, "
        "settings: {slots: 3}}}"
    )
    objects = gridengine_conf.objects(load(f"{nodes}scheduler: {{kind: gridengine, {own}}}"))
    assert objects["host g2"] == {
        "complex_values:ncpus": "16",
        "complex_values:gpu": "1",
        "complex_values:h_vmem": "8G",
    }
    assert (objects["queue a"]["slots"], objects["queue a"]["h_rt"]) == ("3", "48:00:00")
    assert (
        "flush_submit_sec" in objects["scheduler global"],
        objects["configuration global"]["min_uid"],
    ) == (
        False,
        "5",
    )
    objects = pbs_conf.objects(
        load(NODES + "scheduler: {kind: pbs, partitions: {a: {priority: 7}, b: {nodes: g2}}}")
    )
    assert [objects[f"node g{n}"]["resources_available.queues"] for n in (1, 2)] == ["a", "a,b"]
    assert (objects["queue a"]["Priority"], objects["node g1"]["resources_available.ngpus"]) == (
        "7",
        "2",
    )


class Memory(Store):
    """It shows an hour in seconds, and dies after a number of changes."""

    def __init__(self):
        self.objects, self.life = {"server": {"a": "site"}, "queue own": {}}, 99

    def _age(self):
        self.life -= 1
        if not self.life:
            raise KeyboardInterrupt

    def read(self, names):
        return copy.deepcopy(self.objects)

    def create(self, name, attributes):
        self.objects[name] = {}
        self._age()

    def change(self, name, attributes):
        merged = self.objects[name] | attributes
        self.objects[name] = {
            key: value.replace("1h", "3600") for key, value in merged.items() if value
        }
        self._age()

    def delete(self, name):
        del self.objects[name]
        self._age()


@pytest.mark.parametrize("life", [1, 2, 3, 99])
def test_reconciling_converges_after_a_kill_and_takes_back_only_its_own(tmp_path, life):
    store = Memory()
    original = store.read(())

    def reconciler(objects):
        made = Reconciler(store, tmp_path, objects)
        made.read()
        return made

    def reconcile(objects):
        store.life = life
        try:
            reconciler(objects).reconcile(early=False)
        except KeyboardInterrupt:
            reconciler(objects).reconcile(early=False)
        assert list(reconciler(objects).differences(late=False)) == []

    wanted = {"server": {"a": "1", "b": "2"}, "queue new": {"time": "1h"}}
    reconcile(wanted)
    assert store.objects == {
        "server": {"a": "1", "b": "2"},
        "queue own": {},
        "queue new": {"time": "3600"},
    }
    store.objects["queue new"]["time"] = "60"
    assert list(reconciler(wanted).differences(late=False)) == ["queue new: time 60 -> 1h"]
    reconcile({})
    assert store.objects == original


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("FAILED 1792 NonZeroExitCode", ("ended", 7)),
        ("FAILED 7:0 NonZeroExitCode", ("ended", 7)),
        ("CANCELLED 15 None", ("ended", 143)),
        ("CANCELLED 0:15 None", ("ended", 143)),
        ("COMPLETED 0:0 None", ("ended", 0)),
        ("PENDING 0:0 Resources", ("queued", None)),
    ],
)
def test_squeues_exit_code_is_read_in_both_its_forms(line, expected):
    status = read_status(*line.split())
    assert (status.state, status.code) == expected


@pytest.mark.parametrize(
    ("state", "parked"),
    [("drained$", True), ("down$", True), ("draining$", False), ("allocated$", False)],
)
def test_a_node_in_a_reservation_for_maintenance_is_parked_once_its_jobs_have_ended(state, parked):
    assert Slurm().read_nodes(f"n1|a|{state}|1000|4|(null)|repair")["n1"].parked is parked


@pytest.mark.parametrize(
    ("kind", "cut", "ask"),
    [
        ("gridengine", "<job_info><queue_info>", lambda nodes: nodes.jobs()),
        ("pbs", '{"nodes": {"g1": ', lambda nodes: nodes.nodes()),
    ],
)
def test_a_listing_that_is_cut_short_does_not_pass_for_an_empty_one(
    load, monkeypatch, kind, cut, ask
):
    monkeypatch.setattr(drains, "run_on", lambda *_: [cut])
    with pytest.raises(Failure, match="answer cannot be read"):
        ask(drains.Drains(load(f"{NODES}scheduler: {{kind: {kind}}}"), None))
