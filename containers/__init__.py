"""What images are made from: templates, the scripts that run inside a build, and workflows for CI."""
