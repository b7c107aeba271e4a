"""A model with one block that FSDP can wrap."""

from torch import nn


class Block(nn.Linear):
    pass


class Net(nn.Sequential):
    _no_split_modules = ("Block",)

    def __init__(self):
        super().__init__(Block(4, 4), nn.Linear(4, 1))
