"""Images in folders, zip files and manifests."""

from datamodules.images.module import DomainFolderDataModule as DomainFolderDataModule
