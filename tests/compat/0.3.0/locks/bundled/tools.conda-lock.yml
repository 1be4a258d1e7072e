# Written by `hpcdeploy lock`. Commit it; do not edit it.
version: 1
metadata:
  content_hash:
    linux-64: 73dd0baf8e5438da8816254a073ee43b61f8b2cdef6f393e0059cdbc55cb8d9c
  channels:
  - url: https://conda.example.org/main
    used_env_vars: []
  platforms:
  - linux-64
  sources:
  - ../../bundled.yaml
  custom_metadata:
    bytes-linux-64: '218'
package:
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
