"""Trains a small CNN with Caffe on the CPU, to tell horizontal bars from vertical ones.

It makes its own data, and fails unless it gets 95% of new pictures right.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("GLOG_minloglevel", "2")

import caffe
import numpy

BATCH = 64
SIDE = 8
NETWORK = f"""
layer {{ name: "input" type: "Input" top: "picture" top: "label"
  input_param {{ shape {{ dim: {BATCH} dim: 1 dim: {SIDE} dim: {SIDE} }} shape {{ dim: {BATCH} }} }} }}
layer {{ name: "edges" type: "Convolution" bottom: "picture" top: "edges"
  convolution_param {{ num_output: 8 kernel_size: 3 weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "relu" type: "ReLU" bottom: "edges" top: "edges" }}
layer {{ name: "scores" type: "InnerProduct" bottom: "edges" top: "scores"
  inner_product_param {{ num_output: 2 weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }}
"""
random = numpy.random.default_rng(0)


def fill(net):
    """Gives the network a new batch, and returns its labels."""
    labels = random.integers(2, size=BATCH)
    pictures = random.normal(0, 0.2, (BATCH, 1, SIDE, SIDE))
    for index, is_vertical in enumerate(labels):
        rows = pictures[index, 0].T if is_vertical else pictures[index, 0]
        rows[random.integers(SIDE)] += 1
    net.blobs["picture"].data[...] = pictures
    net.blobs["label"].data[...] = labels
    return labels


caffe.set_mode_cpu()
with tempfile.TemporaryDirectory() as folder:
    settings = Path(folder, "solver.prototxt")
    settings.write_text(
        f'net_param {{ {NETWORK} }} base_lr: 0.05 momentum: 0.9 lr_policy: "fixed" random_seed: 1'
    )
    solver = caffe.SGDSolver(str(settings))
for _ in range(300):
    fill(solver.net)
    solver.step(1)
labels = fill(solver.net)
solver.net.forward()
accuracy = (solver.net.blobs["scores"].data.argmax(axis=1) == labels).mean()
print(f"Caffe {caffe.__version__} reaches an accuracy of {accuracy:.0%}")
sys.exit(0 if accuracy >= 0.95 else 1)
