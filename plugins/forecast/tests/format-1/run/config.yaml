name: forecast
recipe: forecast
seed_everything: 0
data:
  class_path: forecast-table
  path: sales.csv
  horizon: 7
  id: null
  time: null
  target: null
  season: null
  static: []
  past: []
  future: []
  time_format: null
  timezone: null
  decimal: null
  skip: null
  lanes: null
  chunk: 16
  seed: null
  trained: null
model:
  class_path: forecast
  network:
    class_path: forecast-lstm
    horizon: ${data.horizon}
    season: ${data.season}
    covariates: ${data.covariates}
    flexibility: ${data.flexibility}
    hidden: 8
    layers: 1
  criterion: null
  lr: 0.01
  weight_decay: 0.1
ckpt_path: null
weights: null
trainer:
  gradient_clip_val: 1.0
  accelerator: cpu
  enable_progress_bar: false
  devices: 1
  enable_model_summary: false
  max_steps: 60
checkpoint:
  every_seconds: 10.0
  every_steps: null
provenance:
  python: 3.11.7
  packages:
    tn-lightning: 0.2.0
    torch: 2.13.0+cpu
    lightning: 2.6.6
    torchmetrics: 1.9.0
    numpy: 2.4.6
    tn-lightning-forecast: 0.2.0
  threads: 1
  directory: /experiment
  arguments:
  - run
  - forecast
  - --data.path
  - sales.csv
  - --data.horizon
  - '7'
  - --model.network.hidden
  - '8'
  - --trainer.accelerator
  - cpu
  - --trainer.enable_progress_bar
  - 'false'
  planned:
  - devices
  - enable_model_summary
  - max_steps
  extended: []
