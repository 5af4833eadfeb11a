"""LightningDataModules for data that comes in domains."""
