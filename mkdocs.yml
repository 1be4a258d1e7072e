site_name: hpcdeploy
site_dir: build/site
strict: true
hooks: [docs/site_files.py]
exclude_docs: |
  /*.py
  __pycache__/
theme:
  name: readthedocs
  # It would be loaded from another site.
  highlightjs: false
plugins: [search]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - Guides: [guide-admin.md, taking-over.md, guide-researcher.md]
  - The cluster:
      - cluster-file.md
      - importing.md
      - apply.md
      - users.md
      - networks.md
      - storage.md
      - nvidia.md
      - schedulers.md
      - site.md
      - security.md
  - Running it: [changing.md, operating.md, checks.md, upgrading-slurm.md, lab.md, removing.md]
  - Software and jobs: [environments.md, images.md, jobs.md, long-runs.md, fit.md]
  - Reference: [reference.md, commands.md, api.md, glossary.md, support.md, compatibility.md, CHANGELOG.md]
  - Development: [CONTRIBUTING.md, architecture.md, benchmarks.md]
