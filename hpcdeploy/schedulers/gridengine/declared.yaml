units: {node: gridengine-exec}
never_restarted: [gridengine]
packages:
  apt:
    gridengine-client: [gridengine-client]
    gridengine-exec: [gridengine-exec]
    gridengine-master: [gridengine-master]
