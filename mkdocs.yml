site_name: trio_otp
site_description: Elixir's Supervisor and GenServer, native to trio

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Start:
      - index.md
      - tutorial.md
      - concepts.md
      - from-elixir.md
  - Guide:
      - processes.md
      - servers.md
      - supervisors.md
      - pools.md
      - isolation.md
      - shutdown.md
      - names.md
      - mailboxes.md
      - asyncio.md
      - testing.md
      - recipes.md
      - applications.md
  - Operation:
      - running.md
      - events.md
      - context.md
      - debugging.md
      - observer.md
      - cluster.md
  - Reference:
      - reference.md
      - guarantees.md
      - performance.md
      - architecture.md

# With --strict, these make a page that is left out, or a link that leads nowhere, fail the build.
validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            filters: ["!^_"]
            inherited_members: true
            docstring_options:
              warn_missing_types: false
