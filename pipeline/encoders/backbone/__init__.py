"""Image networks for inference. To add one, subclass `base.Backbone` and list it in `registry.BACKBONES`."""
