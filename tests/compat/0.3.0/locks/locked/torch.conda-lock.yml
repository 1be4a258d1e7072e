# Written by `hpcdeploy lock`. Commit it; do not edit it.
version: 1
metadata:
  content_hash:
    linux-64: 537b230227ff8a8ee514110e78316fda371684078106a58905ea744ff241e6cd
  channels:
  - url: https://conda.example.org/main
    used_env_vars: []
  platforms:
  - linux-64
  sources:
  - ../../locked.yaml
  custom_metadata:
    bytes-linux-64: '1586'
package:
- name: cuda-version
  version: '12.9'
  manager: conda
  platform: linux-64
  dependencies: {}
  url: https://conda.example.org/main/linux-64/cuda-version-12.9-0.tar.bz2
  hash:
    md5: bb8b39e52103e471c6dc83ab1d916e21
    sha256: 44171388910d58796f09eef9dbeaf4d561cd7659ea3d92d71a4ac97e0de25bda
  category: main
  optional: false
- name: mpi4py
  version: '1.0'
  manager: conda
  platform: linux-64
  dependencies: {}
  url: https://conda.example.org/main/linux-64/mpi4py-1.0-0.tar.bz2
  hash:
    md5: c1fe38b72e16d95e3415ece1f891c388
    sha256: e9806dccf897cb1b2de88d000dd09b7924f30ea062013dd1d63e97e7e2cc0090
  category: main
  optional: false
- name: nccl
  version: '1.0'
  manager: conda
  platform: linux-64
  dependencies: {}
  url: https://conda.example.org/main/linux-64/nccl-1.0-0.tar.bz2
  hash:
    md5: 6296841951a52fe9d790f58346724433
    sha256: 93a37a3625f8c930e221a424c3fd7d396242587da42fa203857bc0c3f9164390
  category: main
  optional: false
- name: numpy
  version: '1.0'
  manager: conda
  platform: linux-64
  dependencies: {}
  url: https://conda.example.org/main/linux-64/numpy-1.0-0.tar.bz2
  hash:
    md5: 2245386817e0fd9506aa0641b11c2f13
    sha256: fcfca373a15f36a563048b2fae41a57a9340d128afaf13bd6ea1bf8bceb89732
  category: main
  optional: false
- name: openmpi
  version: '1.0'
  manager: conda
  platform: linux-64
  dependencies: {}
  url: https://conda.example.org/main/linux-64/openmpi-1.0-0.tar.bz2
  hash:
    md5: 85c3ade5c6e67066ec8a274ae10658e2
    sha256: de0ae448df9f82fc636d2a4e1a86b90e199e8d21723c7c3ad0f0bbbe7ea23b02
  category: main
  optional: false
- name: python
  version: '1.0'
  manager: conda
  platform: linux-64
  dependencies: {}
  url: https://conda.example.org/main/linux-64/python-1.0-0.tar.bz2
  hash:
    md5: 4083ac8b0ca4baffef480efc4c88aeea
    sha256: f093e7040b2600ff2635336447d5f499dbf5e79698408ca94e822058032b2fe1
  category: main
  optional: false
- name: pytorch
  version: '2.10'
  manager: conda
  platform: linux-64
  dependencies:
    __cuda: ''
    cuda-version: 12.9.*
    python: ''
  url: https://conda.example.org/main/linux-64/pytorch-2.10-cuda129_0.tar.bz2
  hash:
    md5: 805f03d67f95761d20267e01cb80a85b
    sha256: 4c85040df7241fd52706b5f05067ec89b9ee59e3db71a834e0336f9a0a82e4ad
  category: main
  optional: false
- name: micromamba
  version: 2.9.0
  manager: conda
  platform: linux-64
  dependencies: {}
  url: https://conda.example.org/main/linux-64/micromamba-2.9.0-0.tar.bz2
  hash:
    md5: 509518485829d5c3b289fd6e574aad85
    sha256: df61bf5702b66f2cf7c65bee99e98860df8693fa855e37ca7c8bd834d68d18ec
  category: installer
  optional: true
