site_name: LEASE
site_description: Offline reinforcement learning from about 100 human preferences
# With plain file names, the site can be read from disk without a server.
use_directory_urls: false

theme:
  name: readthedocs
  # The theme would load its highlighter from the network.
  highlightjs: false

nav:
  - index.md
  - own-robot.md
  - Logs and labels:
      - data.md
      - channels.md
      - plant-tests.md
      - labels.md
      - labelling.md
      - demonstrations.md
  - Models and policies:
      - builds.md
      - envs.md
      - agents.md
      - evaluation.md
      - controllers.md
      - libraries.md
  - Reference:
      - api.md
      - architecture.md
      - method.md
      - formats.md
      - experiments.md
      - results.md

# `make docs` is strict, so each of these warnings fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
