"""A lab for jobs that run long: with a spare node, a partition that preempts, and an image."""

FILE = """\
version: 1
name: night
os: debian-13
connection: lab
networks: {cluster: {subnet: 10.77.0.0/24}}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute:
    hosts: node[1-3]
    addresses: {cluster: 10.77.0.10 + n}
    cpus: 2
    memory: 4GiB
    gpus: {model: h100-sxm, count: 2}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
software: {prefix: /apps/hpcdeploy}
users: {ada: {uid: 2001}}
scheduler:
  partitions:
    batch: {default: true, preempt: requeue}
    urgent: {priority: 5}
environments:
  torch: {recipe: pytorch, cuda: none}
  plain: {packages: [python=3.13], cuda: none}
images: {build: {plain: {environment: plain, base: base}}}
"""
