# The run of "Multi-task Bias-Variance Trade-off Through Functional Constraints".
#   cross-learning fit --config office_home --data.root DIR
# docs/results.md has the comparison, and how we made our choices.
model:
  class_path: cross_learning.FunctionalCrossLearning
  init_args:
    # Stated in the paper.
    metric: accuracy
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
    # The paper's layers. Our choices: He's initialisation, the same for all networks. `stretch` acts below 224 px only.
    network: {class_path: alexnet, init_args: {he_init: true, stretch: false}}
    # Our choice. The paper writes a norm and names none; this is the square of one.
    distance: l2_squared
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
  max_epochs: 90  # our choice
sweep:
  methods: [parametric, functional]
  seeds: 1
  # The paper's consensus weights samples alike, and its other methods domains.
  method_options:
    consensus: {weighting: sample}
  # Our choices: around the paper's 0.12, and below the distance at which separate networks' weights end.
  epsilons:
    functional: [0.03, 0.06, 0.12, 0.25, 0.5]
    parametric: [0.18, 0.59, 1.8, 3.6]
