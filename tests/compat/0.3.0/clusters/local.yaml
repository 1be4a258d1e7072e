# This machine, without root. `make demo` applies this file.
version: 1
name: demo
connection: local
become: false

nodes:
  here: {hosts: localhost}

software:
  prefix: ~/.local/share/hpcdeploy-demo

environments:
  torch: {recipe: pytorch}
