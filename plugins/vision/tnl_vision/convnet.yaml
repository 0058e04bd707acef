seed_everything: 0

data:
  class_path: images
  path: null                  # Change this line to change the dataset: MNIST-format, class folders or COCO.
  augment:
    - {class_path: random-affine, degrees: 5, translate: 0.04, scale: [0.95, 1.05]}
    - {class_path: random-color, brightness: 0.1, contrast: 0.1, saturation: 0.1}
  batch_size: 128

model:
  class_path: optim
  network:
    class_path: small-cnn
    channels: ${data.shape.0}
    outputs: ${data.num_classes}
  criterion: ${data.criterion}   # Cross-entropy, or for COCO its binary form.
  meters: ${data.meters}         # The error, or for COCO mean AP, precision and recall.
  optimizer: {class_path: adamw, lr: 0.005, weight_decay: 0.05, fused: true}
  scheduler: warmup-cosine

trainer:
  max_epochs: 5
  num_sanity_val_steps: 0
