"""Lets torchvision accept the generated CIFAR-10 files, whose checksums are not the real ones."""

import importlib
import sys
from importlib.machinery import PathFinder


class _SkipCifarChecksums:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torchvision.datasets.cifar":
            return None
        utils = importlib.import_module("torchvision.datasets.utils")
        utils.check_md5 = lambda *args, **kwargs: True
        return PathFinder.find_spec(name, path)


sys.meta_path.insert(0, _SkipCifarChecksums)
