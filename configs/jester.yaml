# Rank jokes for new users of Jester 1, 2 or 3. DIR holds one of them, as .xls or .csv.
#   cross-learning fit --config jester --data.root DIR
model:
  class_path: cross_learning.LowRankStructuredPrediction
  init_args:
    penalty: trace_norm
data:
  class_path: datamodules.RatingsDataModule
  init_args:
    max_items: null
trainer:
  max_epochs: 1  # the whole regularization path is one step
  accelerator: cpu
  devices: 1
