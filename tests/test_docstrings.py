"""The docstrings from which the API reference is generated: their examples and their arguments."""

import doctest
import inspect
import pkgutil
import re
import shutil
from dataclasses import dataclass, is_dataclass
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import lease_envs
from tests import plant
from tests.conftest import ROOT, use_store

SOURCES = sorted([*ROOT.glob("lease_envs/**/*.py"), *ROOT.glob("lease_agents/**/*.py")])
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in SOURCES
    if ">>>" in path.read_text()
]


def reference_entries():
    """Map each dotted name in docs/api.md to the members that it lists, or to None for all."""
    entry = r"^::: (\S+)(?:\s+options:\s+members: (\[[^]]*]))?"
    found = re.findall(entry, (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    return {name: re.findall(r"\w+", members) if members else None for name, members in found}


def public_functions():
    for name, members in reference_entries().items():
        value = pkgutil.resolve_name(name)
        if inspect.isfunction(value):
            yield pytest.param(value, value.__doc__, id=name)
        elif inspect.isclass(value):
            if inspect.isfunction(vars(value).get("__init__")) and not is_dataclass(value):
                yield pytest.param(value.__init__, value.__doc__, id=name)
            if members is None:
                members = [member for member in vars(value) if not member.startswith("_")]
            for member in sorted(set(members) - set(inspect.get_annotations(value))):
                method = getattr(value, member)
                if inspect.isfunction(method) or inspect.ismethod(method):
                    yield pytest.param(method, method.__doc__, id=f"{name}.{member}")


@pytest.fixture(scope="module")
def tank(tmp_path_factory, offline):
    """A folder with what the examples assume: the logs `tank.csv`, and their build `tank`."""
    folder = tmp_path_factory.mktemp("tank")
    with pytest.MonkeyPatch.context() as patch:
        use_store(patch, folder)
        patch.chdir(folder)
        plant.logs().to_csv("tank.csv", index=False)
        options = plant.COLUMNS | plant.SMALL
        lease_envs.build("tank", "tank.csv", teacher=plant.near_setpoint, **options)
    return folder


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_print_what_they_show(module, tank, tmp_path):
    shutil.copytree(tank, tmp_path, dirs_exist_ok=True)
    assumed = {"np": np, "gymnasium": gymnasium, "lease_envs": lease_envs}
    assumed |= {"Path": Path, "dataclass": dataclass}
    failed, attempted = doctest.testmod(import_module(module), extraglobs=assumed)
    assert attempted and not failed


def test_the_reference_lists_every_public_name():
    listed = {name for name in reference_entries() if name.count(".") == 1}
    assert listed == {f"lease_envs.{name}" for name in lease_envs.__all__}


@pytest.mark.parametrize(("function", "docstring"), list(public_functions()))
def test_a_public_function_documents_each_of_its_arguments(function, docstring):
    assert docstring
    arguments = set(inspect.signature(function).parameters) - {"self", "cls"}
    # An argument has a line under "Args:", or is named in a sentence.
    described = re.findall(r"^ +\**(\w+): |`\**(\w+)`", docstring, re.MULTILINE)
    assert arguments <= {line or sentence for line, sentence in described}
