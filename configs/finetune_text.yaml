# Train a text encoder itself: one shared network, with adapters for each domain. It needs transformers.
#   cross-learning fit --config finetune_text --data.root reviews.csv --data.domain shop --data.target rating --data.text review
model:
  network: hf/intfloat/e5-small-v2
  task_networks: {class_path: adapters, init_args: {layers: 6, lr_factor: 10}}  # the last block, and the head
  lr: 0.00005
  clip: 1
data:
  class_path: datamodules.TableDataModule
trainer:
  max_epochs: 4
