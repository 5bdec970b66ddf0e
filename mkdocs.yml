site_name: Lazuli
site_description: An independent, drop-in torch_xla for current PyTorch
# So that the site also opens from a folder, without a server.
use_directory_urls: false
exclude_docs: |
  *.py
  *.toml
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/site_pages.py]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_source: false

# The hook adds a page for each public module.
nav:
  - index.md
  - Getting started: [install.md, tutorial.md, steps.md, moving.md, terms.md]
  - Guides for one device:
      [libraries.md, pytorch-features.md, shapes.md, compiling.md, attention.md, offloading.md, matmuls.md, kernels.md,
       export.md, debugging.md]
  - Guides for several devices: [distributed.md, spmd.md, partitioning.md, hosts.md, dtensor.md]
  - Guides for hardware: [plugins.md, planning.md, hardware-check.md]
  - Reference: [settings.md, api.md, operators.md, models.md, patches.md, performance.md]
  - Working on Lazuli: [architecture.md, contributing.md]
