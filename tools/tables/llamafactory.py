"""The fields that `llamafactory-cli train` accepts, read from the source."""

import re

from tools.tables.recipe_fields import DATA, argument_group, finder, transformers_requirement

TABLE = DATA / "llamafactory.json"


def extract(root, version):
    parser = root / "llamafactory/hparams/parser.py"
    names = re.search(r"_TRAIN_ARGS = \[(.*?)\]", parser.read_text("utf-8"), re.DOTALL)[1]
    places = [(str(parser), name) for name in re.findall(r"\w+", names)]
    return transformers_requirement(root) | argument_group(finder(root), "train", *places)
