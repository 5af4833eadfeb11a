"""Tables with a domain column."""

from datamodules.tables.module import TableDataModule as TableDataModule
from datamodules.tables.unlabelled import read_columns as read_columns
