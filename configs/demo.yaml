# The example of `cross-learning demo`: a few digits at four nearby angles. One linear network cannot suit all the
# angles, so the constraints bind. benchmarks/first_run.py chose the example, and each method's learning rate.
#   cross-learning fit --config demo
model:
  network: linear
  epsilon: 0.1
  lr: 0.01
data:
  class_path: datamodules.RotatedDigitsDataModule
  init_args:
    angles: [0, 15, 30, 45]
    train_per_class: 8
    val_per_class: 10
    test_fraction: 0.5
trainer:
  max_epochs: 50
  check_val_every_n_epoch: 5
sweep:
  lrs:
    consensus: [0.003]
    agnostic: [0.003]
