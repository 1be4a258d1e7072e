"""Turns resources into the tasks of one role."""

import itertools
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, assert_never

from hpcdeploy.agent.changes.answer import AnsibleTests
from hpcdeploy.agent.changes.steps import REVERT_SECONDS
from hpcdeploy.playbooks.emit import to_yaml
from hpcdeploy.playbooks.packages import package_tasks
from hpcdeploy.playbooks.payloads import payload_tasks
from hpcdeploy.playbooks.role_files import RoleFiles
from hpcdeploy.playbooks.scripts import Task, guard_task, script_task
from hpcdeploy.playbooks.users import users_task
from hpcdeploy.state import grants
from hpcdeploy.state import resources as r

_SECRET_SCRIPT = """\
umask 077
new=$(mktemp {path}.XXXXXX)
trap 'rm -f "$new"' EXIT
base64 -d > "$new"
chown {owner}:{group} "$new"
chmod {mode:o} "$new"
if cmp -s "$new" {path} && [ "$(stat -c %U%G%a {path})" = {owner}{group}{mode:o} ]; then exit 0; fi
mv "$new" {path}
echo changed
"""
# Slurm has a process for each step, Grid Engine one for each job, and PBS a file.
_NO_JOBS = """\
if grep -qas '^slurmstepd: \\[' /proc/[0-9]*/cmdline || grep -qsx sge_shepherd /proc/[0-9]*/comm ||
  ls /var/spool/pbs/mom_priv/jobs/*.JB >/dev/null 2>&1; then
  echo 'Jobs run here, and this change would harm them. Drain the host, or use `hpcdeploy apply`.' >&2
  exit 1
fi
"""
_NO_GPU_WORK = """\
if grep -qs /dev/nvidia-uvm /proc/[0-9]*/maps; then
  echo 'The GPUs are in use, and this change would harm that work. Wait until it has ended.' >&2
  exit 1
fi
"""


@dataclass(frozen=True)
class RoleTask:
    """What a task is for. After the task that `completes` them, its resources are in place."""

    resources: tuple[r.Resource, ...]
    completes: bool

    @property
    def is_for_users(self) -> bool:
        """Whether each of its resources succeeds or fails by itself."""
        return grants.is_per_user(self.resources[0])


class Role:
    def __init__(
        self,
        name: str,
        resources: Iterable[r.Resource],
        files_of_tree: dict[str, str],
        alone: bool = False,
    ) -> None:
        """`alone` is for a tree that runs without hpcdeploy, so that nothing has drained the hosts."""
        self._alone = alone
        self.name = name
        self.files = RoleFiles(files_of_tree)
        self.steps: dict[str, RoleTask] = {}
        tasks: list[Task] = []
        for batch in _batches(resources):
            made = self._tasks(batch)
            # Ansible tells of no `meta` task.
            told = [task for task in made if "ansible.builtin.meta" not in task]
            self.steps |= {task["name"]: RoleTask(batch, task is told[-1]) for task in told}
            tasks += made
        self.files.contents["tasks/main.yml"] = to_yaml(tasks)

    def _tasks(self, batch: tuple[r.Resource, ...]) -> list[Task]:
        resource = batch[0]
        if isinstance(resource, r.User) or grants.is_per_user(resource):
            return [users_task(self.files, self.name, batch)]
        match resource:
            case r.Package():
                packages = [one for one in batch if isinstance(one, r.Package)]
                return package_tasks(self.files, self.name, packages)
            case r.Folder():
                arguments = {
                    "path": resource.name,
                    "state": "directory",
                    **_attributes(resource),
                }
                return [{"name": f"Create {resource.name}", "ansible.builtin.file": arguments}]
            case r.File():
                return [self._file(resource)]
            case r.Block():
                return [self._block(resource)]
            case r.UserGroup():
                number = {"gid": resource.gid} if resource.gid else {"system": True}
                group = {"name": resource.name, **number}
                return [
                    {"name": f"Set up the group {resource.name}", "ansible.builtin.group": group}
                ]
            case r.Secret():
                return self._secret(resource)
            case r.Command():
                return self._command(resource)
            case r.Service():
                return self._service(resource)
            case _:
                assert_never(resource)

    def _script(
        self, name: str, label: str, script: str, python: bool = False, **arguments: Any
    ) -> Task:
        return script_task(self.files, name, label, script, python, **arguments)

    def _checks(self, resource: r.Command | r.Service) -> tuple[list[Task], dict[str, str]]:
        """The tasks that decide whether the resource is changed, and the condition for that."""
        command = resource if isinstance(resource, r.Command) else None
        if command and command.repeatable and not self._alone:
            return [], {}
        is_python = isinstance(resource, r.Program)
        guard, needed = guard_task(self.files, self.name, resource.name, resource.guard, is_python)
        said = guard["register"]
        stops = [f"{said}.rc not in [0, 1]", AnsibleTests(said).refused]
        if command and command.needs_consent:
            stops.append(AnsibleTests(said).has_consequences)
        guard["failed_when"] = " or ".join(stops)
        if command and command.isolated:
            guard["ignore_errors"] = True
            needed = {"when": f"{said} is not failed and {needed['when']}"}
        if not self._alone or not resource.disturbs_jobs:
            return [guard], needed
        script = _NO_JOBS + (_NO_GPU_WORK if resource.uses_gpus else "")
        stop = self._script(f"Stop if jobs run, before {resource.name}", "no-jobs", script)
        harmless = AnsibleTests(said).harmless
        stop |= {"changed_when": False, "when": f"{needed['when']} and not {harmless}"}
        return [guard, stop], needed

    def _file(self, file: r.File) -> Task:
        if file.content is None:
            return {
                "name": f"Remove {file.name}",
                "ansible.builtin.file": {"path": file.name, "state": "absent"},
            }
        arguments: dict[str, Any]
        if program := self.files.program(file.name, file.content):
            arguments = {"content": program}
        else:
            private = file.private or not file.mode & stat.S_IROTH
            # The suffix keeps linters from reading a shipped file as their own.
            arguments = {"src": self.files.add(f"{file.name}.txt", file.content, private)}
        arguments |= {"dest": file.name, **_attributes(file)}
        arguments |= {"validate": file.test} if file.test else {}
        task = {"name": f"Write {file.name}", "ansible.builtin.copy": arguments}
        return task | ({"diff": False} if file.private else {})

    def _block(self, block: r.Block) -> Task:
        arguments = {
            "path": block.name,
            "block": self.files.text(f"{block.name}.block", block.text),
            "marker": block.BEGIN.replace("BEGIN", "{mark}"),
            # In a container /etc/hosts is a mount point, which cannot be replaced by renaming.
            "unsafe_writes": True,
        }
        task = {
            "name": f"Write the marked lines of {block.name}",
            "ansible.builtin.blockinfile": arguments,
        }
        # With pipelining nothing has made ~/.ansible/tmp on a new host, and the module would warn
        # of that.
        return task | {"vars": {"ansible_remote_tmp": "/tmp"}}

    def _secret(self, secret: r.Secret) -> list[Task]:
        # Through standard input, because `copy: content=` would put it in a file on the admin's
        # machine.
        held, written = f"{self.name}_secret", f"{self.name}_written"
        script = _SECRET_SCRIPT.format(
            path=secret.name,
            owner=secret.owner,
            group=secret.group or secret.owner,
            mode=secret.mode,
        )
        read: Task = {
            "name": f"Read {secret.source} on the controller",
            "ansible.builtin.slurp": {"src": secret.source},
        }
        write = self._script(
            f"Write {secret.name}", secret.name, script, stdin=f"{{{{ {held}.content }}}}"
        )
        if self._alone:
            # To stay under sshd's MaxStartups. Under `apply` all hosts share one connection.
            read["throttle"] = 8
        return [
            read | {"delegate_to": secret.controller, "register": held, "no_log": True},
            write
            | {
                "register": written,
                "changed_when": f"{written}.stdout == 'changed'",
                "no_log": True,
            },
        ]

    def _command(self, command: r.Command) -> list[Task]:
        checks, needed = self._checks(command)
        tasks = []
        if command.payload:
            tasks += payload_tasks(self.files, self.name, command.name, command.payload)
        if isinstance(command, r.Playbook):
            tasks += self._playbook(command.name, command.path)
        if isinstance(command, r.Reboot):
            # A server with many GPUs takes a quarter of an hour to start.
            tasks.append(
                {
                    "name": f"Carry out the {command.name}",
                    "ansible.builtin.reboot": {"reboot_timeout": 1800},
                }
            )
        is_python = isinstance(command, r.Program)
        script = self._script(f"Apply {command.name}", command.name, command.script, is_python)
        if command.isolated:
            script |= {"register": f"{self.name}_isolated", "ignore_errors": True}
        tasks.append(script | {"changed_when": True})
        tasks = [*checks, *(task if "run_once" in task else task | needed for task in tasks)]
        reconnect = {
            "name": f"Reconnect after {command.name}",
            "ansible.builtin.meta": "reset_connection",
        }
        if not isinstance(command, r.Program) or not command.confirm:
            return [*tasks, reconnect] if command.needs_new_login else tasks
        # A large request and a large reply, which a path with too small an MTU would lose.
        echo = {
            "name": f"Test the connection after {command.name}",
            "ansible.builtin.ping": {"data": "{{ 'x' * 65536 }}"},
            # By then the change is undone, but a connection that has agreed on large frames would
            # hang on.
            "timeout": REVERT_SECONDS,
        }
        confirm = self._script(
            f"Confirm {command.name}", f"{command.name}.confirm", command.confirm, python=True
        )
        return [*tasks, reconnect, echo | needed, confirm | {"changed_when": False} | needed]

    def _playbook(self, label: str, path: str) -> list[Task]:
        """One run of its own for all hosts that need it, with Ansible's usual strategy and facts."""
        ran, due = f"{self.name}_playbook", f"{self.name}_due"
        guards = (
            "ansible_play_batch | map('extract', "
            f"hostvars) | rejectattr('{self.name}_guard.rc', 'eq', 0)"
        )
        argv = [
            "{{ ansible_playbook_python }}",
            "-m",
            "ansible",
            "playbook",
            "--inventory={{ inventory_file }}",
        ]
        argv += [
            f"--limit={{{{ {due} | join(',') }}}}",
            "{{ hpcdeploy_site }}/" + self.files.text(f"{label}.path", path),
        ]
        settings = {"ANSIBLE_CONFIG": "{{ ansible_config_file }}", "ANSIBLE_GATHERING": "implicit"}
        run = {
            "name": f"Run the {label}",
            "ansible.builtin.command": {"argv": argv, "expand_argument_vars": False},
            "environment": settings | {"ANSIBLE_STRATEGY": "linear", "ANSIBLE_NOCOLOR": "1"},
            "vars": {due: f"{{{{ {guards} | map(attribute='inventory_hostname') }}}}"},
            "when": f"{due} | length > 0",
            "delegate_to": "localhost",
            "become": False,
            "run_once": True,
            "register": ran,
            "changed_when": True,
            "failed_when": False,
        }
        report = {
            "that": f"{ran}.rc == 0",
            "quiet": True,
            "fail_msg": f"{{{{ {ran}.stdout ~ {ran}.stderr }}}}",
        }
        return [run, {"name": f"Judge the {label}", "ansible.builtin.assert": report}]

    def _service(self, service: r.Service) -> list[Task]:
        if service.reloading:
            script = f"{service.before}{service.reload}\n{service.await_ready}"
            return [
                self._script(f"Reload {service.name}", f"{service.name}.reload", script)
                | {"changed_when": True}
            ]
        checks, needed = self._checks(service)
        arguments = {
            "name": service.name,
            "enabled": True,
            "state": "restarted",
            "daemon_reload": True,
        }
        ready = self._script(
            f"Wait for {service.name}", f"{service.name}.ready", service.await_ready
        )
        before = []
        if service.before:
            task = self._script(f"Prepare {service.name}", f"{service.name}.before", service.before)
            before.append(task | {"changed_when": False} | needed)
        return [
            *checks,
            *before,
            {"name": f"Start {service.name}", "ansible.builtin.systemd_service": arguments}
            | needed,
            ready | {"changed_when": True} | needed,
        ]


def _attributes(resource: r.File | r.Folder) -> dict[str, str]:
    owners = (
        {"owner": resource.owner, "group": resource.group or resource.owner}
        if resource.owner
        else {}
    )
    return {**owners, "mode": f"{resource.mode:04o}"}


def _batch_key(resource: r.Resource) -> tuple[object, ...] | None:
    if isinstance(resource, r.Package):
        return "packages", resource.unless
    if grants.is_per_user(resource):
        return "users", isinstance(resource, r.Command)
    return None


def _batches(resources: Iterable[r.Resource]) -> Iterator[tuple[r.Resource, ...]]:
    """Packages that follow each other are installed together, and users are made together."""
    for key, run in itertools.groupby(resources, _batch_key):
        if key is None:
            yield from ((resource,) for resource in run)
        else:
            yield tuple(run)
