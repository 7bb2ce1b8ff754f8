"""From a data set to the feature cache. `pipeline.extract.extract` is the way in."""
