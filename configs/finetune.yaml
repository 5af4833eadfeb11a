# Train DINOv2 itself on a domain folder: one shared network, with adapters for each domain. It needs transformers.
#   cross-learning fit --config finetune --data.root DIR
model:
  network: hf/facebook/dinov2-small
  task_networks: {class_path: adapters, init_args: {layers: 6, lr_factor: 30}}  # the last block, and the head
  lr: 0.00002
  clip: 1
data:
  class_path: datamodules.DomainFolderDataModule
  init_args:
    image_size: 224
    augment: true
trainer:
  max_epochs: 10
