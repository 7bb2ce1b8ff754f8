"""From the feature cache to answers. `model.train.train` is the way in."""
