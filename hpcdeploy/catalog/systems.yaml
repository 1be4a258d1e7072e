# What differs between operating systems. `release` is ID and VERSION_ID of /etc/os-release.
debian-12: &debian
  release: [debian, "12"]
  glibc: "2.36"
  slurm: "22.05"
  installer: apt
  lab_suite: bookworm
  chrony_conf: /etc/chrony/chrony.conf
  chrony_service: chrony
  packages:
    chrony: [chrony]
    lmod: [lmod]
    munge: [munge]
    slurm-client: [slurm-client, libpmix-dev]  # Slurm opens libpmix.so, which only the -dev package has
    slurmctld: [slurmctld]
    slurmd: [slurmd]
debian-13: {<<: *debian, release: [debian, "13"], glibc: "2.41", slurm: "24.11", lab_suite: trixie}
ubuntu-22.04: {<<: *debian, release: [ubuntu, "22.04"], glibc: "2.35", slurm: "21.08", lab_suite: null}
ubuntu-24.04: {<<: *debian, release: [ubuntu, "24.04"], glibc: "2.39", slurm: "23.11", lab_suite: null}
rocky-9: &el
  release: [rocky, "9"]
  glibc: "2.34"
  slurm: "22.05"
  installer: dnf
  lab_suite: null
  chrony_conf: /etc/chrony.conf
  chrony_service: chronyd
  packages:
    chrony: [chrony]
    lmod: [Lmod]
    munge: [munge]
    slurm-client: [slurm]
    slurmctld: [slurm-slurmctld]
    slurmd: [slurm-slurmd]
alma-9: {<<: *el, release: [almalinux, "9"]}
rhel-9: {<<: *el, release: [rhel, "9"]}
centos-stream-9: {<<: *el, release: [centos, "9"]}
