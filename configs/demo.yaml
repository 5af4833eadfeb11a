# The example of `cross-learning demo`: digits at four nearby angles, too few to learn each angle alone, and linear
# networks, too simple to learn all angles at once. benchmarks/first_run.py chose it, and each method's learning rate.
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
sweep:
  lrs:
    consensus: [0.003]
    agnostic: [0.003]
