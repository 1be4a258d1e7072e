account: slurm
units: {controller: slurmctld, node: slurmd}
never_restarted: [slurm, munge, mariadb]
packages:
  apt:
    munge: [munge]
    slurm-client: [slurm-client, libpmix-dev]  # Slurm opens libpmix.so, which only the -dev package has
    slurm-pam: [libpam-slurm-adopt]
    slurmctld: [slurmctld]
    slurmd: [slurmd]
    slurmdbd: [slurmdbd, slurm-wlm-mysql-plugin]
    mariadb: [mariadb-server]
  ubuntu-22.04:
    slurm-client: [slurm-client]
    slurmdbd: [slurmdbd]
  dnf:
    munge: [munge]
    slurm-client: [slurm]
    slurm-pam: [slurm-pam_slurm]
    slurmctld: [slurm-slurmctld]
    slurmd: [slurm-slurmd]
    slurmdbd: [slurm-slurmdbd]
    mariadb: [mariadb-server]
