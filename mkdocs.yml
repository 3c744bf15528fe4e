site_name: unattn
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Train:
      - training.md
      - sequences.md
      - compiling.md
      - fp8.md
      - derivatives.md
  - Serve:
      - serving.md
      - latent.md
  - Write a mask:
      - masks.md
      - neighborhood.md
  - Scale out:
      - context-parallel.md
      - dtensor.md
  - Move from another library:
      - existing-code.md
      - integrations.md
      - migrating.md
  - Reference:
      - api.md
      - reference.md
      - backends.md
      - vendors.md
      - tuning.md
      - performance.md
      - stability.md
  - Contribute:
      - architecture.md
      - hopper.md
      - triton.md
      - adding-a-backend.md
      - testing.md
