# The default base image for each `os`. It has the hosts' glibc, which the libraries that --nv brings in need.
debian-12: debian:12
debian-13: debian:13
ubuntu-22.04: ubuntu:22.04
ubuntu-24.04: ubuntu:24.04
rocky-9: rockylinux/rockylinux:9
alma-9: almalinux:9
rhel-9: redhat/ubi9:latest
# Its own images are not on the default registry. This one has the same glibc.
centos-stream-9: almalinux:9
ubuntu-26.04: ubuntu:26.04
rocky-10: rockylinux/rockylinux:10
alma-10: almalinux:10
rhel-10: redhat/ubi10:latest
centos-stream-10: almalinux:10
