#!/bin/sh
# Writes the file that NVIDIA's script does, with only the GPUs and the kernel's log in it.
{ nvidia-smi -q -x; dmesg; } 2>&1 | gzip > nvidia-bug-report.log.gz
echo "Running nvidia-bug-report.sh... complete."
