# A linear head on a frozen ResNet-18, whose features are computed once, for any domain folder. It needs timm.
#   cross-learning sweep --config pretrained --data.root DIR
model:
  backbone: timm/resnet18.a1_in1k
  network: linear
  lr: 0.01
data:
  class_path: datamodules.DomainFolderDataModule
  init_args:
    image_size: 128
trainer:
  max_epochs: 30
