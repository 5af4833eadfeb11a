# List the items that each user will take up next. FILE has a user and an item in each row, and perhaps a time.
#   cross-learning fit --config top_n --data.root FILE
model:
  class_path: cross_learning.LowRankStructuredPrediction
  init_args:
    objective: top_n
data:
  class_path: datamodules.RatingsDataModule
  init_args:
    max_items: null
trainer:
  max_epochs: 1  # the whole regularization path is one step
  accelerator: cpu
  devices: 1
