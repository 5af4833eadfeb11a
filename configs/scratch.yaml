# A small CNN trained from scratch, for any domain folder.
#   cross-learning sweep --config scratch --data.root DIR
model:
  network: small_cnn
data:
  class_path: datamodules.DomainFolderDataModule
  init_args:
    image_size: 32
    augment: true
trainer:
  max_epochs: 30
