"""The ResNets of torchvision, in floating point and in int8. `network.ResNet` is the backbone."""
