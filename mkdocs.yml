# `make docs` gathers the pages in build/manual, and builds them into build/site.
site_name: fused_ops
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., build/typed]
          options:
            heading_level: 3
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_"]
nav:
  - Overview: README.md
  - Using it:
      - docs/trainers.md
      - docs/models.md
      - docs/optimizers.md
      - docs/memory.md
      - docs/operators.md
      - docs/api.md
  - Hardware:
      - docs/backends.md
      - docs/cpu.md
      - docs/ascend.md
  - Speed:
      - docs/performance.md
      - docs/benchmarking.md
      - docs/tuning.md
  - For contributors:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/testing.md
      - docs/audit.md
  - CHANGELOG.md
