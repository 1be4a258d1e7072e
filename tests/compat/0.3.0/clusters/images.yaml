# No cluster at all: a CI job that builds and publishes images.
version: 1
name: images
os: debian-13

environments:
  torch: {recipe: pytorch, cuda: "12.9"}
  torch-cpu: {recipe: pytorch, cuda: none}

images:
  registry: oras://registry.example.org/research
  build:
    torch: {environment: torch}
    torch-cpu: {environment: torch-cpu}
