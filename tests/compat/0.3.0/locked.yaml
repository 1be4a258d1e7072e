version: 1
name: locked
os: debian-12
software: {channels: [https://conda.example.org/main]}
environments:
  torch: {recipe: pytorch, cuda: "12.9"}
