site_name: braidflow
site_dir: build/site
# So that the pages also open as plain files.
use_directory_urls: false
hooks: [tools/manual.py]
watch: [README.md, CONTRIBUTING.md]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  /examples/
  /license.md

# tools/manual.py adds index.md, contributing.md and the API reference.
nav:
  - Home: index.md
  - Start:
      - installing.md
      - training.md
      - Fine-tuning to serving: fine-tuning.md
      - Migrating: migrating.md
  - Train:
      - graphs.md
      - mixed-precision.md
      - sparse.md
      - Many ranks: distributed.md
      - operators.md
      - debugging.md
  - Deploy:
      - Exporting: export.md
      - Optimizing: optimizing.md
      - quantization.md
      - serving.md
  - Devices:
      - opencl.md
      - cuda.md
  - Look up:
      - Compatibility: compatibility.md
      - limits.md
      - Settings: settings.md
      - performance.md
  - Develop:
      - architecture.md
      - contributing.md
