"""LightningDataModules for data that comes in domains."""

from datamodules.datasets import DomainDataModule
from datamodules.errors import DataError
from datamodules.images import DomainFolderDataModule
from datamodules.images.digits import RotatedDigitsDataModule
from datamodules.images.office_home import OfficeHomeDataModule
from datamodules.ratings import RatingsDataModule
from datamodules.tables import TableDataModule
from datamodules.tables.synthetic import SyntheticRegressionDataModule

__all__ = [
    "DataError",
    "DomainDataModule",
    "DomainFolderDataModule",
    "OfficeHomeDataModule",
    "RatingsDataModule",
    "RotatedDigitsDataModule",
    "SyntheticRegressionDataModule",
    "TableDataModule",
]
