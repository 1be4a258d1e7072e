"""Ansible finds a strategy by the name of its file."""

from ansible.plugins.strategy import host_pinned

from hpcdeploy.deploy.in_ansible.workers import keeping_workers

StrategyModule = keeping_workers(host_pinned.StrategyModule)
