# uv run --group docs mkdocs serve
site_name: paramserver
site_description: A parameter server that speaks plain HTTP
strict: true
use_directory_urls: false  # so that the built pages also open from disk
exclude_docs: /hooks/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Training:
          - torch.md
          - torch-idioms.md
          - python.md
          - tables.md
          - optimizers.md
          - changing-tables.md
          - disk.md
          - training.md
          - rounds.md
          - typescript.md
          - Examples: repository/examples/README.md
      - Saving and moving a model:
          - checkpoints.md
          - import-export.md
          - paddle.md
      - Serving:
          - serving.md
          - replicas.md
      - Running servers:
          - server.md
          - durability.md
          - cluster.md
          - resizing.md
          - standbys.md
          - coordinators.md
      - In production:
          - operations.md
          - upgrading.md
          - docker.md
          - kubernetes.md
          - ray.md
          - security.md
          - monitoring.md
          - dashboard.md
          - sizing.md
  - Reference:
      - reference/client.md
      - reference/tables.md
      - reference/batch.md
      - reference/communicators.md
      - reference/torch.md
      - reference/ray.md
      - reference/errors.md
      - reference/types.md
      - reference/cli.md
      - protocol.md
      - errors.md
      - combinations.md
      - glossary.md
  - Internals:
      - architecture.md
      - formats.md
      - performance.md
      - benchmark.md
      - many-tables.md
not_in_nav: /repository/

theme:
  name: material
  font: false  # The default fonts come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # as git hosts do

hooks:
  - docs/hooks/command_line.py
  - docs/hooks/fences.py
  - docs/hooks/repository_links.py

plugins:
  - search:
      separator: '[\s\-.,:()/]+'  # so that save_checkpoint finds Client.save_checkpoint
  - mkdocstrings:
      handlers:
        python:
          paths: [clients/python]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false  # Methods are written async, but block on a Client.
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

watch: [clients/python]
