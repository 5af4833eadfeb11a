# A linear head on a frozen text encoder, whose features are computed once. It needs transformers.
#   cross-learning fit --config text --data.root reviews.csv --data.domain shop --data.target rating --data.text review
model:
  backbone: hf/intfloat/e5-small-v2
  epsilon: auto
data:
  class_path: datamodules.TableDataModule
  init_args:
    val_fraction: 0
trainer:
  max_epochs: 60
  check_val_every_n_epoch: 5
