"""The tasks that install packages."""

from collections.abc import Sequence

from hpcdeploy.agent.changes.steps import PATIENTLY
from hpcdeploy.playbooks.role_files import RoleFiles
from hpcdeploy.playbooks.scripts import Task, guard_task, script_task
from hpcdeploy.state.resources import Package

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
# The lists are fetched once in a run, and again if the repositories change.
now=$({ echo "$HPCDEPLOY_RUN"; apt-config dump; apt-get indextargets --no-release-info; } | sha256sum)
if [ "$(cat /run/hpcdeploy-apt-lists 2>/dev/null)" != "$now" ]; then
  patiently apt-get update -q >/dev/null
  echo "$now" > /run/hpcdeploy-apt-lists
fi
# The apt module would fetch its Python bindings itself and start again, which fails under Mitogen.
if dpkg-query -Wf '${db:Status-Status}' python3-apt 2>/dev/null | grep -qx installed; then exit 0; fi
apt-get install -qy --no-install-recommends -o DPkg::Lock::Timeout=300 python3-apt
"""
# Each run of Ansible makes this folder, with a name of its own.
_RUN = "{{ lookup('ansible.builtin.config', 'DEFAULT_LOCAL_TMP') }}"


def package_tasks(files: RoleFiles, role: str, packages: Sequence[Package]) -> list[Task]:
    first = packages[0]
    names = [package.name for package in packages]
    tasks = []
    install: Task = {"name": f"Install {', '.join(names)}"}
    if first.installer == "apt":
        tasks.append(_prepare_apt(files, role))
        options = {"install_recommends": False, "lock_timeout": 300}
        install["ansible.builtin.apt"] = {"name": names, **options}
        if any(package.stays_stopped for package in packages):
            # Unlike a policy-rc.d, this leaves nothing behind if the run is killed.
            install["environment"] = {"SYSTEMD_OFFLINE": "1"}
    else:
        install["ansible.builtin.dnf"] = {"name": names}
    if not first.unless:
        return [*tasks, install]
    guard, needed = guard_task(files, role, f"for the site's own {first.name}", first.unless)
    return [*tasks, guard, install | needed]


def _prepare_apt(files: RoleFiles, role: str) -> Task:
    said = f"{role}_apt"
    return script_task(files, "Prepare apt", "prepare-apt", PATIENTLY + _PREPARE_APT) | {
        "environment": {"HPCDEPLOY_RUN": _RUN},
        "register": said,
        "changed_when": f"{said}.stdout != ''",
    }
