# What differs between operating systems. `release` is ID and VERSION_ID of /etc/os-release.
debian-12: &debian
  release: [debian, "12"]
  glibc: "2.36"
  slurm: "22.05"
  installer: apt
  lab_suite: bookworm
  chrony_conf: /etc/chrony/chrony.conf
  chrony_service: chrony
  nvidia_distro: debian12
  nvidia_key: 3bf863cc.pub
  nvidia_packages: debian
  nvidia_branch: 535
  packages:
    beegfs: [beegfs-client-dkms, beegfs-utils]
    ext4: [e2fsprogs]
    infiniband: [infiniband-diags]
    infiniband-manager: [opensm]
    iscsi: [open-iscsi]
    lustre: [lustre-client-modules-dkms, lustre-client-utils]
    nfs: [nfs-common]
    nfs-server: [nfs-kernel-server]
    node-exporter: [prometheus-node-exporter]
    prometheus: [prometheus, prometheus-alertmanager]
    omnipath: [infiniband-diags, libpsm2-2]
    omnipath-manager: [opa-fm]
    rdma: [kmod, rdma-core, ibverbs-providers, ibverbs-utils, perftest]
    roce: []
    sssd: [sssd-ldap, libnss-sss, libpam-sss]
    xfs: [xfsprogs]
    chrony: [chrony]
    lmod: [lmod]
    munge: [munge]
    slurm-client: [slurm-client, libpmix-dev]  # Slurm opens libpmix.so, which only the -dev package has
    slurm-pam: [libpam-slurm-adopt]
    slurmctld: [slurmctld]
    slurmd: [slurmd]
    slurmdbd: [mariadb-server, slurmdbd, slurm-wlm-mysql-plugin]
    gridengine-client: [gridengine-client]
    gridengine-exec: [gridengine-exec]
    gridengine-master: [gridengine-master]
debian-13: {<<: *debian, release: [debian, "13"], glibc: "2.41", slurm: "24.11", lab_suite: trixie,
  nvidia_distro: debian13, nvidia_key: 8793F200.pub, nvidia_branch: 550}
ubuntu-22.04: {<<: *debian, release: [ubuntu, "22.04"], glibc: "2.35", slurm: "21.08", lab_suite: null,
  nvidia_distro: ubuntu2204, nvidia_packages: ubuntu, nvidia_branch: null}
ubuntu-24.04: {<<: *debian, release: [ubuntu, "24.04"], glibc: "2.39", slurm: "23.11", lab_suite: null,
  nvidia_distro: ubuntu2404, nvidia_packages: ubuntu, nvidia_branch: null}
rocky-9: &el
  release: [rocky, "9"]
  glibc: "2.34"
  slurm: "22.05"
  installer: dnf
  lab_suite: null
  chrony_conf: /etc/chrony.conf
  chrony_service: chronyd
  nvidia_distro: rhel9
  nvidia_key: D42D0685.pub
  nvidia_packages: null
  nvidia_branch: null
  packages:
    beegfs: [beegfs-client-dkms, beegfs-utils]
    ext4: [e2fsprogs]
    infiniband: [infiniband-diags]
    infiniband-manager: [opensm]
    iscsi: [iscsi-initiator-utils]
    lustre: [lustre-client-dkms, lustre-client]
    nfs: [nfs-utils]
    nfs-server: [nfs-utils]
    node-exporter: [node-exporter]
    prometheus: [prometheus, alertmanager]
    omnipath: [infiniband-diags, libpsm2]
    omnipath-manager: [opa-fm]
    rdma: [rdma-core, libibverbs-utils, perftest]
    roce: []
    sssd: [sssd-ldap, authselect, oddjob-mkhomedir]
    xfs: [xfsprogs]
    chrony: [chrony]
    lmod: [Lmod]
    munge: [munge]
    slurm-client: [slurm]
    slurm-pam: [slurm-pam_slurm]
    slurmctld: [slurm-slurmctld]
    slurmd: [slurm-slurmd]
    slurmdbd: [mariadb-server, slurm-slurmdbd]
alma-9: {<<: *el, release: [almalinux, "9"]}
rhel-9: {<<: *el, release: [rhel, "9"]}
centos-stream-9: {<<: *el, release: [centos, "9"]}
