"""Keeps Ansible's workers for a whole tree.

Ansible forks one for each task on each host, which costs several times what most tasks do. Its
strategies still decide what runs where, and a worker does nothing until it is told to.
"""

import contextlib
import multiprocessing
import os
import select
import threading
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

import ansible_mitogen.affinity
import ansible_mitogen.process
import ansible_mitogen.strategy
from ansible import context
from ansible._internal._task import TaskContext
from ansible.errors import AnsibleError
from ansible.executor.process.worker import WorkerProcess
from ansible.plugins.loader import get_plugin_loader_namespace

# On a machine with two or three CPUs, Mitogen would pin all workers to one.
ansible_mitogen.affinity.policy = ansible_mitogen.affinity.Policy()


class _Worker(WorkerProcess):  # type: ignore[misc]
    def __init__(self, pool: "Workers", **arguments: Any) -> None:
        super().__init__(**arguments)
        # After an error, Ansible then exits without waiting for it.
        self.daemon = True
        self._pool = pool
        self.orders, self._own_end = multiprocessing.Pipe()

    def start(self) -> None:
        super().start()
        self._own_end.close()

    def _run(self) -> None:
        # Only Ansible's first process may hold these, so that its death ends every worker.
        for worker in self._pool.all:
            worker.orders.close()
        # Mitogen would leave its multiplexer after each task.
        ansible_mitogen.process.get_worker_model().on_binding_close = lambda: None
        threading.Thread(target=self._end_once_dismissed).start()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._take(*self._own_end.recv())
                self._own_end.send("done")

    def _end_once_dismissed(self) -> None:
        """Also in the middle of a task, which would wait for a dead multiplexer for ever."""
        hang_up = select.poll()
        hang_up.register(self._own_end, select.POLLHUP)
        hang_up.poll()
        os._exit(0)

    def _take(self, host_name: str, task_id: str, known: dict[str, Any]) -> None:
        host = self._pool.manager.get_inventory().get_host(host_name)
        play, task = self._pool.tasks[task_id]
        self._host = host
        # Running a task fills its templates in.
        self._task = task.copy(exclude_parent=True, exclude_tasks=True)
        self._task._parent = task._parent
        # Given no hosts, Ansible would list them all for each task.
        own = {"_hosts": [host_name], "_hosts_all": [host_name]}
        self._task_vars = self._variable_manager.get_vars(play, host, task, **own) | known
        kept = host.vars, host.groups
        with TaskContext(self._task):
            super()._run()
        # Ansible has emptied them.
        host.vars, host.groups = kept


class Workers:
    """They know no `throttle`, no handlers and no includes."""

    def __init__(self, manager: Any, plays: Sequence[Any]) -> None:
        self.manager = manager
        self.tasks: dict[str, tuple[Any, Any]] = {}
        # The results that each task may read: those of its own play.
        self._registers: dict[str, frozenset[str]] = {}
        for play in plays:
            own = {task._uuid: task for block in play.compile() for task in block.get_tasks()}
            self.tasks |= {key: (play, task) for key, task in own.items()}
            registers = frozenset(task.register for task in own.values())
            self._registers |= dict.fromkeys(own, registers)
        self.all: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._busy: dict[Any, _Worker] = {}

    def give(self, given: dict[str, Any]) -> None:
        """`given` has the arguments of one of Ansible's own workers."""
        task = given["task"]
        variables = given["task_vars"]
        known = {name: variables[name] for name in self._registers[task._uuid] if name in variables}
        if task.run_once:
            # It reads the results of other hosts, which only a new worker has.
            self.finish()
            known["ansible_play_batch"] = variables["ansible_play_batch"]
        worker = self._free_worker(given)
        worker.orders.send((given["host"].name, task._uuid, known))
        self._busy[worker.orders] = worker

    def collect(self, timeout: float | None = 0) -> None:
        for orders in wait(list(self._busy), timeout):
            worker = self._busy.pop(orders)
            try:
                worker.orders.recv()
            except (EOFError, ConnectionError):
                raise AnsibleError("A worker has died.") from None
            self._idle.append(worker)

    def _free_worker(self, given: dict[str, Any]) -> _Worker:
        if not self._idle:
            # The manager has a place for each host that may be worked on at once in this play.
            self.collect(0 if len(self.all) < len(self.manager._workers) else None)
        if self._idle:
            return self._idle.pop()
        worker = _Worker(
            self,
            final_q=self.manager._final_q,
            loader=self.manager.get_loader(),
            variable_manager=self.manager.get_variable_manager(),
            shared_loader_obj=get_plugin_loader_namespace(),
            worker_id=len(self.all),
            cliargs=context.CLIARGS,
            **given,
        )
        self.all.append(worker)
        worker.start()
        return worker

    def finish(self) -> None:
        """A worker that is ended too soon could keep the lock of the queue of results."""
        while self._busy:
            self.collect(timeout=None)
        for worker in self.all:
            worker.orders.close()
        for worker in self.all:
            worker.join()
        self.all.clear()
        self._idle.clear()
        self._busy.clear()


def keeping_workers(strategy: type) -> type:
    """That strategy of Ansible's, under Mitogen."""

    class Keeping(strategy):  # type: ignore[misc]
        def _queue_task(self, host: Any, task: Any, task_vars: Any, play_context: Any) -> None:
            given = {"host": host, "task": task, "task_vars": task_vars}
            given["play_context"] = play_context
            self._queued_task_cache[host.name, task._uuid] = given
            self._tqm.send_callback("v2_runner_on_start", host, task)
            self._tqm.kept_workers.give(given)
            self._pending_results += 1

        def _process_pending_results(self, *arguments: Any, **options: Any) -> Any:
            self._tqm.kept_workers.collect()
            return super()._process_pending_results(*arguments, **options)

    return type("StrategyModule", (ansible_mitogen.strategy.StrategyMixin, Keeping), {})
