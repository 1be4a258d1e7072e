version: 1
name: small
os: debian-13
connection: lab
networks:
  cluster: {subnet: 10.77.0.0/24, mtu: 9000}
nodes:
  head: {hosts: head1, roles: [controller, login], addresses: {cluster: 10.77.0.1}}
  compute: {hosts: "node[1-3]", addresses: {cluster: 10.77.0.10 + n}, cpus: 2, memory: 4GiB}
storage:
  home: {kind: external, path: /home}
  apps: {kind: external, path: /apps}
software: {prefix: /apps/hpcdeploy, channels: [https://conda.example.org/main]}
users:
  ada: {uid: 2001}
scheduler:
  partitions:
    batch: {nodes: [compute], default: true}
    short: {nodes: [node1], max_time: 30m}
environments:
  tools: {packages: [python=3.12, optuna]}
images: {registry: oras://127.0.0.1:42743/lab, https: false, build: {tools: {environment: tools, base: base}}}
