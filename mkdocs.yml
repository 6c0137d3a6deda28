site_name: flowrl
site_description: Distributed reinforcement learning as short dataflow plans, on Ray and JAX.
use_directory_urls: false  # So that site/index.html also opens from the disk.
exclude_docs: |
  tools/
  __pycache__/

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  favicon: logo.svg
  logo: logo.svg
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Light mode}
extra_css: [manual.css]

nav:
  - Getting started:
      - index.md
      - rllib.md
  - Tasks:
      - envs.md
      - compiled-envs.md
      - plans.md
      - write-a-plan.md
      - write-an-operator.md
      - runs.md
      - debugging.md
      - many-agents.md
      - offline.md
      - cluster.md
      - deploy.md
  - Concepts:
      - concepts.md
      - networks.md
      - failures.md
      - glossary.md
  - Reference:
      - cli.md
      - metrics.md
      - learning.md
      - performance.md
      - changelog.md
      - contributing.md
      - Generated from the code:  # docs/tools/reference.py adds the operators, the commands and a page for each topic.
          - Overview: api.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

hooks: [docs/tools/reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plans]
          options:
            docstring_section_style: table
            docstring_options: {warn_missing_types: false}
            extensions: ["docs/tools/reference.py:Docstrings"]
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_overloads: false
            show_root_full_path: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
