# The API reference, which scripts/docs builds from the docstrings.
site_name: raygrid API reference
docs_dir: docs/api
site_dir: build/docs
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
nav:
  - raygrid: index.md
  - raygrid.nerf: nerf.md
  - raygrid.compat: compat.md
  - raygrid.reference: reference.md
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # The source is only read, so nothing has to be compiled.
            allow_inspection: false
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: true
            show_source: false
