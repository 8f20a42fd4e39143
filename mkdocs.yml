site_name: trialwise
site_description: Bayesian models of trial-by-trial change in cognitive parameters

theme:
  name: material
  font: false # so that the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

nav:
  - Home: README.md
  - Getting started:
      - tutorial.md
      - coming-from.md
      - r.md
      - recipes.md
      - glossary.md
  - Data and models:
      - data.md
      - choosing-a-model.md
      - models.md
      - observations.md
      - learners.md
      - observers.md
      - extending.md
  - Fitting:
      - command-line.md
      - pooling.md
      - engines.md
      - neural.md
      - scale.md
  - Results:
      - outputs.md
      - flags.md
      - group.md
      - checks.md
      - validation.md
  - Methods:
      - methods.md
      - schumacher-2025.md
      - accuracy.md
      - performance.md
  - Reference:
      - reference.md
      - stored-format.md
      - architecture.md
      - CHANGELOG.md

exclude_docs: |
  /*.py
  __pycache__/

hooks: [docs/mkdocs_hooks.py]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as GitHub's, so that links work in the repository too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            extensions: [docs/griffe_extensions.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
