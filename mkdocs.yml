site_name: fastglm
site_description: Exact generalised linear models on data too big for memory
use_directory_urls: false # so that the pages also open from a folder

# This theme brings its own fonts. Its highlighter would come from the network.
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]

nav:
  - Quick start: index.md
  - coming-from.md
  - Models:
      - formulas.md
      - families.md
      - inference.md
      - many-models.md
      - smooths.md
      - penalties.md
      - constraints.md
      - fixed-effects.md
      - exponential-family.md
  - Data:
      - lakes.md
      - memory.md
      - clusters.md
  - Using a model:
      - evaluation.md
      - comparing.md
      - deploying.md
      - scikit-learn.md
  - Worked examples:
      - pricing.md
      - nightly-jobs.md
      - ab-test.md
  - Reference:
      - command-line.md
      - api.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
