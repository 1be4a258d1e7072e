"""One ansible-playbook for several trees, so that it starts and logs in to each host only once.

Its playbook is a pipe. Each line there is a tree's folder, and an empty line ends the run.
"""

import gc
import signal
import sys

from ansible import constants, context
from ansible.cli import CLI
from ansible.cli.playbook import PlaybookCLI
from ansible.executor.task_queue_manager import TaskQueueManager
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from ansible.playbook import Playbook
from ansible.plugins.loader import become_loader, lookup_loader, shell_loader
from ansible.vars.manager import VariableManager


class Series(PlaybookCLI):  # type: ignore[misc]
    def run(self) -> int:
        CLI.run(self)
        # Otherwise each worker would load these again.
        shell_loader.get("sh", class_only=True)
        become_loader.get("sudo", class_only=True)
        lookup_loader.get("ansible.builtin.file", class_only=True)
        # Looking for results every millisecond would take a good part of a CPU.
        constants.DEFAULT_INTERNAL_POLL_INTERVAL = 0.004
        (pipe,) = context.CLIARGS["args"]
        with open(pipe) as lines:
            while folder := lines.readline().rstrip("\n"):
                _play(folder)
        return 0


def _play(folder: str) -> None:
    """A host that fails is left out of the later plays. The others go on."""
    # Mitogen can be imported only once Ansible has set its plugins up.
    from hpcdeploy.deploy.in_ansible.workers import Workers

    loader = DataLoader()
    inventory = InventoryManager(loader, [f"{folder}/inventory.yml"])
    variables = VariableManager(loader, inventory, CLI.version_info(gitinfo=False))
    playbook = Playbook.load(f"{folder}/site.yml", variable_manager=variables, loader=loader)
    loader.set_basedir(folder)
    manager = TaskQueueManager(inventory, variables, loader, {}, forks=context.CLIARGS["forks"])
    manager.load_callbacks()
    manager.send_callback("v2_playbook_on_start", playbook)
    manager.kept_workers = Workers(manager, playbook.get_plays())
    # The collector would touch, and so copy, every page in each worker.
    gc.freeze()
    for play in playbook.get_plays():
        manager.run(play)
    manager.kept_workers.finish()
    manager.send_callback("v2_playbook_on_stats", manager._stats)
    manager.cleanup()


if __name__ == "__main__":
    # ansible-runner has Ansible ignore the hang-up that tells of hpcdeploy's death. It would then
    # finish its task, such as replacing a file, without the lock.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    Series.cli_executor(["ansible-playbook", *sys.argv[1:]])
