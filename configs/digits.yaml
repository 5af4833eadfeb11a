# The built-in example with few samples, where sharing matters. `cross-learning sweep` uses it when no data is named.
data:
  class_path: datamodules.RotatedDigitsDataModule
  init_args:
    train_per_class: 3
    val_per_class: 5
