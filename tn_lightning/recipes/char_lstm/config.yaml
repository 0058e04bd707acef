seed_everything: 0

data:
  class_path: text
  path: null              # A UTF-8 file or a folder. By default, Python's own help topics.
  documents: paragraphs   # Or lines, files, stream.
  symbols: characters     # Or bytes, words.
  lanes: 32
  chunk: 64

model:
  class_path: tbptt
  network:
    class_path: language-model
    vocabulary_size: ${data.vocabulary_size}
    embedding: 64
    hidden: 256
    layers: 1
    dropout: 0.1
    cell: lstm            # Or gru, min-gru.
  criterion: cross-entropy
  optimizer: {class_path: adamw, lr: 0.01, weight_decay: 0.1, fused: true}
  scheduler: warmup-cosine
  meters:
    perplexity: perplexity

# Unless max_steps or max_epochs is given, the run's length follows from the text's.
trainer:
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
