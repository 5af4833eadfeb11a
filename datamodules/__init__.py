"""LightningDataModules for data that comes in domains."""

from datamodules.datasets import DomainDataModule
from datamodules.digits import RotatedDigitsDataModule
from datamodules.errors import DataError
from datamodules.images import DomainFolderDataModule
from datamodules.office_home import OfficeHomeDataModule
from datamodules.ratings import RatingsDataModule
from datamodules.synthetic import SyntheticRegressionDataModule
from datamodules.tables import TableDataModule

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
