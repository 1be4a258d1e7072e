"""The tasks that install packages."""

from collections.abc import Sequence

from hpcdeploy.agent.changes.steps import PATIENTLY
from hpcdeploy.playbooks.role_files import RoleFiles
from hpcdeploy.playbooks.scripts import Task, guard_task, script_task
from hpcdeploy.state.resources import Package

# Ansible's module would first install Python's bindings, and read all lists twice at each use.
_APT_INSTALL = """\
export DEBIAN_FRONTEND=noninteractive DEBIAN_PRIORITY=critical LC_ALL=C.UTF-8
install() {
  apt-get install -qy --no-install-recommends -o DPkg::Lock::Timeout=300 \\
    -o DPkg::Options::=--force-confdef -o DPkg::Options::=--force-confold \\
    -o APT::Cmd::Pattern-Only=true "$@" </dev/null
}
# apt refuses to work after an install that was cut short. That one may also still be running.
if [ -n "$(ls /var/lib/dpkg/updates; dpkg --audit)" ]; then
  for try in $(seq 300); do
    dpkg --force-confold --configure --pending 2>&1 | grep 'locked by another process' || break
    sleep 1
  done
  install --fix-broken --no-remove
fi
# Only those that are missing, since apt would upgrade the others.
installed=$(dpkg-query -Wf '${db:Status-Status} ${Package}\\n')
for name; do
  shift
  printf '%s\\n' "$installed" | grep -qxF "installed $name" || set -- "$@" "$name"
done
[ $# -gt 0 ] || exit 0
# The lists are fetched once in a run, and again if the repositories change.
now=$({ echo "$HPCDEPLOY_RUN"; apt-config dump; apt-get indextargets --no-release-info; } | sha256sum)
if [ "$(cat /run/hpcdeploy-apt-lists 2>/dev/null)" != "$now" ]; then
  patiently apt-get update -q
  echo "$now" > /run/hpcdeploy-apt-lists
fi
install "$@"
"""
# Each run of Ansible makes this folder, with a name of its own.
_RUN = "{{ lookup('ansible.builtin.config', 'DEFAULT_LOCAL_TMP') }}"


def package_tasks(files: RoleFiles, role: str, packages: Sequence[Package]) -> list[Task]:
    first = packages[0]
    names = [package.name for package in packages]
    title = f"Install {', '.join(names)}"
    install: Task
    if first.installer == "apt":
        install = script_task(files, title, "apt-install", PATIENTLY + _APT_INSTALL)
        install["ansible.builtin.command"]["argv"] += ["sh", *names]
        install["environment"] = {"HPCDEPLOY_RUN": _RUN}
        if any(package.stays_stopped for package in packages):
            # Unlike a policy-rc.d, this leaves nothing behind if the run is killed.
            install["environment"]["SYSTEMD_OFFLINE"] = "1"
        install["register"] = f"{role}_apt"
        install["changed_when"] = f"{role}_apt.stdout != ''"
    else:
        install = {"name": title, "ansible.builtin.dnf": {"name": names}}
    if not first.unless:
        return [install]
    guard, needed = guard_task(files, role, f"for the site's own {first.name}", first.unless)
    return [guard, install | needed]
