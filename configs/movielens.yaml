# Rank films for new users of MovieLens 100k. DIR holds u.data, and u.item for the titles.
#   cross-learning fit --config movielens --data.root DIR
model:
  class_path: cross_learning.LowRankStructuredPrediction
  init_args:
    penalty: trace_norm
data:
  class_path: datamodules.RatingsDataModule
  init_args:
    max_items: 100  # the most rated films; null keeps all, and so does --model.objective top_n
trainer:
  max_epochs: 1  # the whole regularization path is one step
  accelerator: cpu
  devices: 1
