"""The quick reading of installed metadata agrees with importlib.metadata."""

import sys
from importlib import metadata

import pytest

from trainguard.util import package_metadata


@pytest.fixture(autouse=True)
def laid_over(write, here, monkeypatch):
    """A folder ahead of the environment, with a newer pluggy and both kinds of egg-info."""
    write("pluggy-99.0.dist-info/METADATA", "Name: pluggy\nVersion: 99.0+local\n")
    write("Old_Egg.egg-info/PKG-INFO", "Name: Old-Egg\r\nVersion: 1.2\r\n")
    points = (
        "[a]\nb = c\n\n[trainguard]\n# no = no\nsite = site.hooks : Plugin.one [extra]\n[d]\ne=f"
    )
    write("Old_Egg.egg-info/entry_points.txt", points)
    write("older-3.egg-info", "Name: older\nVersion: 3\n")
    monkeypatch.setattr(sys, "path", [str(here), *sys.path])
    package_metadata.forget()
    yield
    package_metadata.forget()


def test_versions():
    names = {each.name for each in metadata.distributions()}
    assert {"pluggy", "Old-Egg", "older", "trainguard"} <= names
    assert {n: package_metadata.version(n) for n in names} == {
        n: metadata.version(n) for n in names
    }
    assert package_metadata.version("no-such-package") is None


@pytest.mark.parametrize("group", ["trainguard", "console_scripts", "pytest11"])
def test_entry_points(group):
    real = {
        point.name: ":".join(filter(None, [point.module, point.attr]))
        for point in metadata.entry_points(group=group)
    }
    assert package_metadata.entry_points(group) == real != {}
