site_name: tn-lightning
nav:
  - index.md
  - Guides:
      - guides/forecast.md
      - guides/stateful-model.md
      - guides/serving.md
      - guides/hugging-face.md
      - guides/from-lightning.md
  - Manual:
      - data.md
      - datamodules.md
      - iterators.md
      - archives.md
      - engine.md
      - meters.md
      - logs.md
      - tensorboard.md
      - recurrent.md
      - layers.md
      - streams.md
      - export.md
      - resume.md
      - configs.md
      - runs.md
      - plugins.md
  - porting.md
  - architecture.md
  - Benchmarks:
      - benchmarks/training.md
      - benchmarks/lstm.md
      - benchmarks/streams.md
      - benchmarks/forecast.md
      - benchmarks/data.md
      - benchmarks/meters.md
      - benchmarks/logs.md
      - benchmarks/command.md
      - benchmarks/growth.md
  - api.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            inherited_members: true
