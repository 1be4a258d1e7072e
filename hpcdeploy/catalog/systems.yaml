# What differs between operating systems. `release` is ID and VERSION_ID of /etc/os-release.
# Each scheduler names its packages in its own `declared.yaml`.
# `lab_base` is the Debian that the lab makes its hosts from.
debian-12: &debian
  release: [debian, "12"]
  glibc: "2.36"
  slurm: "22.05"
  pmix: true
  installer: apt
  lab_base: debian-12
  codename: bookworm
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
    ipmi: [ipmitool]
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
debian-13: {<<: *debian, release: [debian, "13"], glibc: "2.41", slurm: "24.11", lab_base: debian-13,
  codename: trixie, nvidia_distro: debian13, nvidia_key: 8793F200.pub, nvidia_branch: 550}
ubuntu-24.04: &ubuntu {<<: *debian, release: [ubuntu, "24.04"], glibc: "2.39", slurm: "23.11", codename: noble,
  nvidia_distro: ubuntu2404, nvidia_packages: ubuntu, nvidia_branch: null}
ubuntu-22.04: {<<: *ubuntu, release: [ubuntu, "22.04"], glibc: "2.35", slurm: "21.08", pmix: false, codename: jammy,
  nvidia_distro: ubuntu2204}
ubuntu-26.04: {<<: *ubuntu, release: [ubuntu, "26.04"], glibc: "2.43", slurm: "25.11", lab_base: debian-13,
  codename: resolute, nvidia_distro: ubuntu2604, nvidia_key: 60DF8A40.pub}
rocky-9: &el
  release: [rocky, "9"]
  glibc: "2.34"
  slurm: "22.05"
  pmix: true
  installer: dnf
  module_streams: true
  lab_base: debian-12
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
    ipmi: [ipmitool]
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
alma-9: {<<: *el, release: [almalinux, "9"]}
rhel-9: {<<: *el, release: [rhel, "9"]}
centos-stream-9: {<<: *el, release: [centos, "9"]}
rocky-10: &el10 {<<: *el, release: [rocky, "10"], glibc: "2.39", slurm: "26.05", module_streams: false,
  lab_base: debian-13, nvidia_distro: rhel10, nvidia_key: CDF6BA43.pub}
alma-10: {<<: *el10, release: [almalinux, "10"]}
rhel-10: {<<: *el10, release: [rhel, "10"]}
centos-stream-10: {<<: *el10, release: [centos, "10"]}
