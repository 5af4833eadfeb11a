"""Tables with a domain column."""

from datamodules.tables.module import TableDataModule as TableDataModule
