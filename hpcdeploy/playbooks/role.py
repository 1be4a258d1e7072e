"""Turns resources into the tasks and files of one role.

Whatever may hold a user's text is a file of the role, which Ansible copies or looks up but never
templates.
"""

import hashlib
import itertools
import json
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, assert_never

from hpcdeploy.agent.changes import accounts
from hpcdeploy.agent.changes.answer import AnsibleTests
from hpcdeploy.agent.changes.steps import PATIENTLY, REVERT_SECONDS
from hpcdeploy.playbooks import modules
from hpcdeploy.playbooks.emit import to_yaml
from hpcdeploy.remote import packer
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
# Linux takes 128 KiB in one argument.
_LONGEST_ARGUMENT = 100_000
_PREPARE_APT = """\
export DEBIAN_FRONTEND=noninteractive
# apt refuses to work after an install that was cut short. That one may also still be running.
if [ -n "$(ls /var/lib/dpkg/updates; dpkg --audit)" ]; then
  for try in $(seq 300); do
    LC_ALL=C dpkg --force-confold --configure --pending 2>&1 | grep 'locked by another process' || break
    sleep 1
  done
  apt-get install -qy --fix-broken --no-remove --no-install-recommends -o DPkg::Lock::Timeout=300
fi
if dpkg-query -Wf '${db:Status-Status}' python3-apt 2>/dev/null | grep -qx installed; then exit 0; fi
patiently apt-get update -q
apt-get install -qy --no-install-recommends -o DPkg::Lock::Timeout=300 python3-apt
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
        modules: dict[str, str],
        alone: bool = False,
    ) -> None:
        """`modules` are the files that all roles of a tree share, by their names. It adds to them.

        `alone` is for a tree that runs without hpcdeploy, so that nothing has drained the hosts.
        """
        self._alone = alone
        self.name = name
        self._modules = modules
        self.files: dict[str, bytes] = {}
        # Those of `files` that only their owner may read.
        self.private: set[str] = set()
        self.steps: dict[str, RoleTask] = {}
        tasks: list[dict[str, Any]] = []
        for batch in _batches(resources):
            made = self._tasks(batch)
            # Ansible tells of no `meta` task.
            told = [task for task in made if "ansible.builtin.meta" not in task]
            self.steps |= {task["name"]: RoleTask(batch, task is told[-1]) for task in told}
            tasks += made
        self.files["tasks/main.yml"] = to_yaml(tasks)

    def _tasks(self, batch: tuple[r.Resource, ...]) -> list[dict[str, Any]]:
        match resource := batch[0]:
            case _ if grants.is_per_user(resource):
                return [self._users(batch)]
            case r.Package():
                return self._packages([one for one in batch if isinstance(one, r.Package)])
            case r.Folder():
                arguments = {
                    "path": resource.name,
                    "state": "directory",
                    **modules.attributes(resource),
                }
                return [{"name": f"Create {resource.name}", "ansible.builtin.file": arguments}]
            case r.File():
                return [self._file(resource)]
            case r.Block():
                return [self._block(resource)]
            case r.User():
                return [self._users(batch)]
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

    def _add(self, label: str, content: bytes) -> str:
        name = stem = re.sub(r"[^A-Za-z0-9.]+", "-", label)[-60:].strip("-.")
        for number in itertools.count(2):
            if f"files/{name}" not in self.files:
                break
            name = f"{number}-{stem}"
        self.files[f"files/{name}"] = content
        return name

    def _program(self, label: str, text: str) -> str | None:
        """An expression that gives the text back, if it holds modules of the agent."""
        if not (program := packer.unpack(text)):
            return None
        files = {f"{name.replace('.', '/')}.py": source for name, source in program.modules.items()}
        # A rollback may run the programs of two releases.
        if any(self._modules.setdefault(name, source) != source for name, source in files.items()):
            return None
        before = self._add(f"{label}.start.txt", program.before.encode())
        after = self._add(f"{label}.end.txt", program.after.encode())
        names = "".join(f"  '{name}',\n" for name in files)
        return (
            f"{{{{ lookup('ansible.builtin.file', '{before}', rstrip=false)\n"
            f"~ (query('ansible.builtin.file',\n{names}  rstrip=false) | to_json)\n"
            f"~ lookup('ansible.builtin.file', '{after}', rstrip=false) }}}}"
        )

    def _shared(self, label: str, text: str) -> str:
        """An expression that gives a text which may be large, and which other roles may have too."""
        name = f"{label}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.txt"
        self._modules[name] = text
        return f"{{{{ lookup('ansible.builtin.file', '{name}') }}}}"

    def _users(self, batch: tuple[r.Resource, ...]) -> dict[str, Any]:
        rows = ",\n".join(json.dumps(modules.row(resource)) for resource in batch)
        program = f"{packer.pack(accounts.__name__)}sys.exit(main(sys.argv[1] == 'True'))"
        more = f" and {len(batch) - 1} more" if batch[1:] else ""
        # Without `string`, an older Ansible would take the text for a list.
        stdin = self._shared("users", f"[{rows}]\n").replace(" }}", " | string }}")
        task = self._script(f"Set up {batch[0].name}{more}", "users", program, True, stdin=stdin)
        task["ansible.builtin.command"]["argv"].append("{{ ansible_check_mode | string }}")
        said = f"{self.name}_users"
        unchanged = """'{"changed": 0,'"""
        task |= {"register": said, "changed_when": f"{unchanged} not in {said}.stdout"}
        isolated = {"ignore_errors": True} if isinstance(batch[0], r.Command) else {}
        return task | {"check_mode": False} | isolated

    def _program_file(self, label: str, content: bytes) -> str | None:
        return self._program(label, content.decode()) if packer.is_packed(content) else None

    def _lookup(self, label: str, text: str) -> str:
        if program := self._program(label, text):
            return program
        name = self._add(label, text.rstrip("\n").encode() + b"\n")
        return f"{{{{ lookup('ansible.builtin.file', '{name}') }}}}"

    def _script(
        self, name: str, label: str, script: str, python: bool = False, **arguments: Any
    ) -> dict[str, Any]:
        interpreter = ["/usr/bin/python3", "-Ic"] if python else ["/bin/sh", "-ec"]
        if len(script) > _LONGEST_ARGUMENT and not python and "stdin" not in arguments:
            argv = [*interpreter, 'eval "$(cat)"']
            arguments["stdin"] = self._shared("script", script)
        else:
            argv = [*interpreter, self._lookup(f"{label}.{'py' if python else 'sh'}", script)]
        task = {
            "name": name,
            "ansible.builtin.command": {"argv": argv, "expand_argument_vars": False, **arguments},
        }
        return task | (
            {"environment": {r.HOST[1:]: "{{ inventory_hostname }}"}}
            if r.HOST[1:] in script
            else {}
        )

    def _guard(
        self, label: str, script: str, python: bool = False
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The task that runs a guard, and the condition for the tasks after it."""
        variable = f"{self.name}_guard"
        options = {
            "register": variable,
            "changed_when": False,
            "failed_when": False,
            "check_mode": False,
        }
        task = self._script(f"Check {label}", f"{label}.guard", script, python)
        return task | options, {"when": f"{variable}.rc != 0"}

    def _checks(
        self, resource: r.Command | r.Service
    ) -> tuple[list[dict[str, Any]], dict[str, str]]:
        """The tasks that decide whether the resource is changed, and the condition for that."""
        command = resource if isinstance(resource, r.Command) else None
        guard, needed = self._guard(resource.name, resource.guard, isinstance(resource, r.Program))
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

    def _packages(self, packages: list[r.Package]) -> list[dict[str, Any]]:
        first = packages[0]
        tasks = [self._prepare_apt()] if first.installer == "apt" else []
        install = modules.install(first.installer, [package.name for package in packages])
        if first.installer == "apt" and any(package.stays_stopped for package in packages):
            # Unlike a policy-rc.d, this leaves nothing behind if the run is killed.
            install["environment"] = {"SYSTEMD_OFFLINE": "1"}
        if not first.unless:
            return [*tasks, install]
        guard, needed = self._guard(f"for the site's own {first.name}", first.unless)
        return [*tasks, guard, install | needed]

    def _prepare_apt(self) -> dict[str, Any]:
        # The apt module would fetch its Python bindings itself and start again, which fails under
        # Mitogen.
        variable = f"{self.name}_bindings"
        task = self._script("Prepare apt", "prepare-apt", PATIENTLY + _PREPARE_APT)
        return task | {"register": variable, "changed_when": f"{variable}.stdout != ''"}

    def _file(self, file: r.File) -> dict[str, Any]:
        if file.content is None:
            return {
                "name": f"Remove {file.name}",
                "ansible.builtin.file": {"path": file.name, "state": "absent"},
            }
        arguments: dict[str, Any]
        if program := self._program_file(file.name, file.content):
            arguments = {"content": program}
        else:
            # The suffix keeps linters from reading a shipped file as their own.
            arguments = {"src": self._add(f"{file.name}.txt", file.content)}
            if file.private or not file.mode & stat.S_IROTH:
                self.private.add(f"files/{arguments['src']}")
        arguments |= {"dest": file.name, **modules.attributes(file)}
        arguments |= {"validate": file.test} if file.test else {}
        task = {"name": f"Write {file.name}", "ansible.builtin.copy": arguments}
        return task | ({"diff": False} if file.private else {})

    def _block(self, block: r.Block) -> dict[str, Any]:
        arguments = {
            "path": block.name,
            "block": self._lookup(f"{block.name}.block", block.text),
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

    def _secret(self, secret: r.Secret) -> list[dict[str, Any]]:
        # Through standard input, because `copy: content=` would put it in a file on the admin's
        # machine.
        held, written = f"{self.name}_secret", f"{self.name}_written"
        script = _SECRET_SCRIPT.format(
            path=secret.name,
            owner=secret.owner,
            group=secret.group or secret.owner,
            mode=secret.mode,
        )
        read: dict[str, Any] = {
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

    def _command(self, command: r.Command) -> list[dict[str, Any]]:
        checks, needed = self._checks(command)
        tasks = self._payload(command.name, command.payload) if command.payload else []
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

    def _playbook(self, label: str, path: str) -> list[dict[str, Any]]:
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
            "{{ hpcdeploy_site }}/" + self._lookup(f"{label}.path", path),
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

    def _payload(self, label: str, payload: r.Payload) -> list[dict[str, Any]]:
        programs = {
            name: program
            for name, body in payload.files
            if (program := self._program_file(f"{label}-{name}", body))
        }
        sources = [
            {"name": name, "source": self._add(f"{label}-{name}.txt", body)}
            for name, body in payload.files
            if name not in programs
        ]
        packages = [
            {"name": download.name, "source": download.cache_name} for download in payload.downloads
        ]
        images = [
            {"name": f"{image.version}.sif", "source": image.cache_name} for image in payload.images
        ]

        def send(name: str, folder: str, items: list[dict[str, str]]) -> dict[str, Any]:
            arguments = {
                "src": folder + "{{ item.source }}",
                "dest": payload.folder + "/{{ item.name }}",
                "mode": "0644",
            }
            loop = {"diff": False, "loop": items, "loop_control": {"label": "{{ item.name }}"}}
            return {"name": name, "ansible.builtin.copy": arguments, **loop}

        folder = {"path": payload.folder, "state": "directory", "mode": "0755"}
        tasks: list[dict[str, Any]] = [
            {"name": f"Make room to {label}", "ansible.builtin.file": folder}
        ]
        for name, program in programs.items():
            copy = {"content": program, "dest": f"{payload.folder}/{name}", "mode": "0644"}
            tasks.append(
                {"name": f"Send {name} to {label}", "ansible.builtin.copy": copy, "diff": False}
            )
        if sources:
            tasks.append(send(f"Send the scripts to {label}", "", sources))
        if packages:
            task = send(f"Send the packages to {label}", "{{ hpcdeploy_packages }}/", packages)
            if payload.spares:
                there, every = f"{self.name}_there", f"{self.name}_packages"
                look = self._script(
                    f"See what is there to {label}", f"{label}.there", payload.spares
                )
                tasks.append(look | {"register": there, "changed_when": False})
                lacking = f"rejectattr('name', 'in', {there}.stdout_lines | default([]))"
                task |= {"vars": {every: packages}, "loop": f"{{{{ {every} | {lacking} }}}}"}
            tasks.append(task)
        if images:
            tasks.append(send(f"Send the image to {label}", "{{ hpcdeploy_images }}/", images))
        return tasks

    def _service(self, service: r.Service) -> list[dict[str, Any]]:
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
