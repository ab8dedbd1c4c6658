"""Finds and opens the files of every stored format."""

import functools
import io
import pickle
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parent
FORMATS = sorted(int(path.name) for path in DIRECTORY.iterdir() if path.name.isdigit())


def get_formats(since=1):
    return [version for version in FORMATS if version >= since]


def load_pickle(version, name, transform=lambda value: value):
    return transform(pickle.loads((DIRECTORY / str(version) / f"{name}.pickle").read_bytes()))


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


class PublicUnpickler(pickle.Unpickler):
    """Rejects formulaic's classes, and the private names of jaxols and of JAX."""

    def find_class(self, module, name):
        assert not module.startswith("jax") or "._" not in f"{module}.{name}"
        assert not module.startswith("formulaic")
        return super().find_class(module, name)


def copy_by_public_pickle(value):
    return PublicUnpickler(io.BytesIO(pickle.dumps(value))).load()


def parametrize_loaders(since=1, round_trip=copy_by_pickle):
    """Give a test `load(name)` for each format from `since`, with and without a `round_trip`."""
    loaders = {}
    for version in get_formats(since):
        load = functools.partial(load_pickle, version)
        loaders[f"format {version}"] = load
        loaders[f"format {version}, stored again"] = functools.partial(load, transform=round_trip)
    return pytest.mark.parametrize("load", list(loaders.values()), ids=list(loaders))
