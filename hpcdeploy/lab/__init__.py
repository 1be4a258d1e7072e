"""Real systemd hosts with real sshd, in namespaces on this machine.

One process, the switch, is the first of its own PID, mount and network namespaces, and everything
else lives inside those. When it ends the kernel takes all of that away, so only cgroups and files
can outlast a crash.
"""
