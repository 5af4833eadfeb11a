# Sharing that sets itself, for a table with a domain column. `fit` lays this under your options for any table, unless
# you name another method, network or epsilon.
#   cross-learning fit --data.root sites.csv --data.domain site --data.target y
model:
  epsilon: auto
data:
  class_path: datamodules.TableDataModule
  init_args:
    val_fraction: 0  # every row trains, since each member of the model holds out another fold
trainer:
  max_epochs: 60  # it usually stops earlier
  check_val_every_n_epoch: 5  # if you give validation rows, which are then only scored
