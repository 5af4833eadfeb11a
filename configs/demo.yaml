# The example of `cross-learning demo`: a few digits, turned by a quarter from each domain to the next, so that one
# domain's 6 is another's 9. benchmarks/first_run.py chose the example, and each method's learning rate.
#   cross-learning fit --config demo
model:
  network: mlp
  lr: 0.003
data:
  class_path: datamodules.RotatedDigitsDataModule
  init_args:
    angles: [0, 90, 180, 270]
    train_per_class: 8
    val_per_class: 10
    test_fraction: 0.5
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
sweep:
  lrs:
    consensus: [0.01]
    agnostic: [0.01]
    fine_tuning: [0.01]
