version: 1
name: bundled
os: debian-12
connection: local
become: false
nodes: {here: {hosts: localhost}}
software: {prefix: software, channels: [https://conda.example.org/main]}
environments:
  tools: {packages: [numpy]}
