# Rank sushi for new users. DIR holds sushi3b.5000.10.score; give an .order file's own path to use that.
# Score files from before 29 December 2015 have their scale inverted, so get a later copy.
#   cross-learning fit --config sushi --data.root DIR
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
