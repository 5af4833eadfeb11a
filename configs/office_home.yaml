# The run of "Multi-task Bias-Variance Trade-off Through Functional Constraints".
#   cross-learning fit --config office_home --data.root DIR
#   cross-learning sweep --config office_home --data.root DIR    # its whole comparison
model:
  class_path: cross_learning.FunctionalCrossLearning
  init_args:
    # Stated in the paper.
    metric: accuracy
    network: alexnet
    epsilon: 0.12
    optimizer: sgd
    lr: 0.003
    weight_decay: 0
    scheduler: constant
    dual_lr: 10
    constraint_evaluation: exact
    weighting: domain
    supervise_central: false
    warm_start: 0
    # Our choice: the paper names no norm. Also ours: all networks start from one initialisation.
    distance: l1
data:
  class_path: datamodules.OfficeHomeDataModule
  init_args:
    # Stated in the paper.
    image_size: 224
    test_fraction: 0.2
    val_fraction: 0
    # Our choices.
    batch_size: 32
    augment: false
trainer:
  max_epochs: 100  # our choice
sweep:
  methods: [parametric, functional]
  seeds: 1
  # The paper's consensus weights samples alike, and its other methods domains.
  method_options:
    consensus: {weighting: sample}
  # Our choice around the paper's 0.12. The parametric grid is derived from the trained extremes.
  epsilons:
    functional: [0.03, 0.06, 0.12, 0.25, 0.5]
