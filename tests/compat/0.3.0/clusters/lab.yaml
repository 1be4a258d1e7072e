# Four bare hosts on this machine. `hpcdeploy lab up lab.yaml` starts them.
version: 1
name: lab
os: debian-13
connection: lab

networks:
  cluster: {subnet: 10.77.0.0/24, mtu: 9000}

nodes:
  head:
    hosts: head1
    roles: [controller, login]
    addresses: {cluster: 10.77.0.1}
  compute:
    hosts: node[1-3]
    addresses: {cluster: 10.77.0.10 + n}
    cpus: 2
    memory: 4GiB

storage:
  home: {kind: external, path: /home}

users:
  ada: {uid: 2001}

scheduler:
  kind: slurm
  partitions:
    batch: {nodes: [compute], max_time: 12:00:00, default: true}

environments:
  torch: {recipe: pytorch}
