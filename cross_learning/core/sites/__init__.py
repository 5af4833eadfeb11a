"""The site layer: each site's departure from any centre, solved exactly, with multipliers that the data sets."""
