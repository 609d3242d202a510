# `make docs` builds this into build/site. The site loads nothing from other hosts.
site_name: multiswag
site_dir: build/site
use_directory_urls: false  # So that the pages also open without a server.
exclude_docs: generator/
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from another host. Pygments colours the code instead.
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [docs/generator/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            preload_modules: [members, orchestrator]
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}

nav:
  - Home: README.md
  - tutorial.md
  - Data:
      - tables.md
      - targets.md
      - data.md
      - hugging-face.md
      - datasets.md
      - large-data.md
  - Training:
      - settings.md
      - models.md
      - own-training.md
      - frameworks.md
      - library.md
      - notebooks.md
      - estimators.md
  - Experiments:
      - comparison.md
      - studies.md
      - tuning.md
      - runs.md
      - costs.md
      - tracking.md
      - clusters.md
      - jobs.md
      - cluster/README.md
      - faults.md
      - limits.md
      - gpus.md
  - Deployment:
      - deployment.md
      - serving.md
      - after.md
  - Background:
      - methods.md
      - calibration.md
      - results.md
      - speed.md
      - benchmarks/README.md
      - glossary.md
      - examples/README.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - reference/python.md
      - formats.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
