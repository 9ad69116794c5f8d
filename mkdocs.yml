# Zensical builds the manual from this file: run `make docs`.
site_name: Stoker
site_description: Train PyTorch models with correct metrics, exact resume and built-in debugging.
site_dir: site

theme:
  font: false  # Web fonts would come from another host.
  icon:
    logo: lucide/flame
  features:
    - content.code.copy
    - navigation.footer
    - navigation.top
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: deep orange
      accent: deep orange
      toggle: {icon: lucide/sun, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: deep orange
      accent: deep orange
      toggle: {icon: lucide/moon, name: Switch to light mode}

extra_css:
  - style.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
      # Anchors are spelled as on GitHub, where the pages are read too.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          paths: [src]
          options:
            # The constructors of dataclasses must be known before the API is rearranged.
            extensions: [dataclasses, tools/public_api.py]
            allow_inspection: false  # Reading the source needs no torch.
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: public
            group_by_category: false
            heading_level: 3
            line_length: 80
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Migrating to Stoker: migrating.md
  - Recipes:
      - recipes/fine-tuning.md
      - recipes/several-optimizers.md
      - recipes/cluster.md
      - recipes/spot-machines.md
      - recipes/diverged-run.md
      - examples.md
  - Training:
      - training.md
      - optimizers.md
      - evaluation.md
      - extensions.md
      - writing-extensions.md
      - log.md
      - interruptions.md
      - watch.md
      - helpers.md
  - Checkpoints:
      - resuming.md
      - checkpoints.md
      - weights.md
      - storage.md
      - going-back.md
      - recovering.md
  - Debugging:
      - doctor.md
      - findings.md
      - nonfinite.md
      - bad-examples.md
      - monitors.md
  - Speed and scale:
      - speed.md
      - compiling.md
      - data-loading.md
      - profiling.md
      - devices.md
      - distributed.md
      - sharding.md
  - Results:
      - command-line.md
      - viewer.md
      - media.md
      - trackers.md
      - records.md
  - Benchmarks:
      - benchmarks/speed.md
      - benchmarks/reliability.md
      - benchmarks/doctor.md
      - benchmarks/scale.md
  - Reference:
      - API reference:
          - Overview: api.md
          - api/stoker.md
          - api/evaluation.md
          - api/extensions.md
          - api/doctor.md
          - api/media.md
          - api/records.md
          - api/trends.md
          - api/integrations.md
      - combining.md
      - run-folder.md
      - architecture.md
      - changelog.md
