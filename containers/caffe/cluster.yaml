# Caffe for the CPU, from Debian 11, the last Debian that has it. That base gets no more updates.
#   hpcdeploy image build containers/caffe/cluster.yaml
#   apptainer exec caffe.sif python3 /opt/caffe/train.py
version: 1
name: caffe

environments:
  # With no Python, so that python3 is Debian's, which has Caffe.
  bare: {packages: [ca-certificates], cuda: none}

images:
  build:
    caffe:
      environment: bare
      base: docker://debian:11
      packages: [caffe, python3-caffe]
      files: {/opt/caffe/train.py: train.py}
      run: [python3 -B -c 'import caffe']
