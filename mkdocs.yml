site_name: dtf
site_dir: dist/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/tools/hooks.py]
exclude_docs: tools/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
