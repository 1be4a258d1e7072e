units: {node: pbs}
never_restarted: [pbs]
