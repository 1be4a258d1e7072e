"""Ansible finds a strategy by the name of its file."""

from ansible.plugins.strategy import linear

from hpcdeploy.deploy.in_ansible.workers import keeping_workers

StrategyModule = keeping_workers(linear.StrategyModule)
