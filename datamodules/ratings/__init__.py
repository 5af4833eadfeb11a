"""Users' ratings of items."""

from datamodules.ratings.module import RatingsDataModule as RatingsDataModule
