"""The invariants. What they rest on is what checks saw and admins did, and not the records."""

from hpcdeploy.agent.healing.observations import Checked, Claimed, HoldAsked, Released, ResumeAsked
from hpcdeploy.agent.health.traits import Harm
from tests.simulation.histories import NODES


class Watcher:
    def __init__(self, site):
        self._site = site
        # For each node, the faults that break jobs: those that it has seen itself, and with the
        # time of each, those that the controller has been told of or a person has found.
        self._seen = {name: set() for name in NODES}
        self._told = {name: {} for name in NODES}
        # When each was made.
        self.holds = {}
        # The nodes that an admin has resumed with scontrol since a rollout last looked.
        self.taken_from_a_rollout = set()
        # For each node that a run has claimed, that run's hold on the cluster's lock.
        self._claims = {}
        # The hosts that a running apply has changed.
        self.being_changed = set()
        # The nodes that were away when a file was applied, and have lacked it since.
        self.behind = set()

    def node_checked(self, name, verdicts):
        is_heard = self._site.scheduler.answering
        for check, verdict in verdicts.items():
            if verdict.state == "pass":
                self._seen[name].discard(check)
                self._told[name].pop(check, None)
            elif verdict.harm is Harm.BREAKS_JOBS:
                self._seen[name].add(check)
                if is_heard:
                    self._told[name][check] = self._site.clock.time()

    def node_accepted(self, name):
        self._seen[name].clear()

    def controller_told(self, observations, is_written):
        for one in observations:
            told = self._told.get(one.host, {})
            if isinstance(one, Claimed):
                self.taken_from_a_rollout.discard(one.host)
                self._claims[one.host] = self._site.hosts["head1"].lock_holder
            elif isinstance(one, Released):
                self._claims.pop(one.host, None)
            elif isinstance(one, Checked):
                for check in one.passed:
                    if told.get(check, 0) <= one.at:
                        told.pop(check, None)
                if is_written:
                    own = (fault.check for fault in one.failed if fault.closed_by == "check")
                    told.update({check: max(one.at, told.get(check, 0)) for check in own})
            elif isinstance(one, HoldAsked) and is_written:
                self.holds[one.host] = self._site.clock.time()
            elif isinstance(one, ResumeAsked):
                if self.holds.get(one.host, 0) <= one.at:
                    self.holds.pop(one.host, None)
                if one.force:
                    told.clear()
                    self.behind.discard(one.host)

    def run_told(self, records):
        """A run that is told that healing has a node does not have it, and asks again."""
        for name, own in records.items():
            if own["claim"] and own["claim"]["work"] == "healing":
                self._claims.pop(name, None)

    def access_on(self, name):
        """The one thing that edits of the file change."""
        return self._site.hosts[name].accounts["lin"].expiry_day

    def _is_behind(self, name):
        return name in self.behind and self.access_on(name) != self.access_on("head1")

    def healer_wrote(self, events):
        for event in events:
            in_window = self._site.scheduler.state(event.host).endswith(("$", "maint", "maint*"))
            assert not (in_window and event.event == "failed"), f"In its window: {event}"

    def job_starts(self, job, name):
        assert not self._seen[name], f"Job {job.id} starts on {name}, with {self._seen[name]}"
        assert name not in self.holds, f"Job {job.id} starts on {name}, which is held"
        assert not self._is_behind(name), f"Job {job.id} starts on {name}, which is behind"

    def node_returns(self, name):
        faults = list(self._told[name])
        assert not faults, f"{name} returns with no proof against {faults}"
        assert name not in self.holds, f"{name} returns, and its hold is lost"
        run = self._site.hosts["head1"].lock_holder
        assert not run or self._claims.get(name) is not run, f"{name} returns while a run has it"

    def node_reboots(self, name, by_healing):
        if name not in self.taken_from_a_rollout:
            assert not self._site.scheduler.busy(name), f"{name} is rebooted under a job"
        if by_healing:
            assert name not in self.being_changed, f"Healing reboots {name} during an apply"

    def after_each_step(self):
        self.behind = set(filter(self._is_behind, self.behind))
        for name in self.holds:
            node = self._site.scheduler.nodes[name]
            assert node.drained or node.down, f"{name} is in service, and its hold is lost"
