# 60 synthetic regression tasks, each with 10 features and only 12 training samples.
#   cross-learning sweep --config regression
model:
  network: linear
  lr: 0.1
  weight_decay: 0
data:
  class_path: datamodules.SyntheticRegressionDataModule
  init_args:
    train_per_class: 12
    batch_size: 240
trainer:
  max_epochs: 80
  check_val_every_n_epoch: 10
sweep:
  methods: [fine_tuning, parametric, functional]
  seeds: 5
