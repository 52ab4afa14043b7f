import sys

import pytest

from rlhf.errors import UserError
from rlhf.workers.user_code import load_object


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_imports_its_neighbours_and_hides_no_library(tmp_path):
    (tmp_path / "é: x").mkdir()
    (tmp_path / "é: x/plugin_neighbour.py").write_text("VALUE = 9")
    (tmp_path / "é: x/math.py").write_text("import math, plugin_neighbour\nroot = math.sqrt(plugin_neighbour.VALUE)")
    assert load_object("é: x/math.py:root", "key") == 3


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("package", ["plugin_package", "json", "plugin-package"])
def test_a_file_inside_a_package_has_its_relative_imports_whatever_the_package_is_called(tmp_path, package):
    files = {
        "__init__.py": "ONE = 1",
        "shared.py": "TWO = 2",
        "scores/__init__.py": "def late():\n    from . import near\n    return near.FOUR",
        "scores/near.py": "FOUR = 4",
        "scores/r.py": "from .. import ONE, shared\nfrom .near import FOUR\nvalue = ONE + shared.TWO + FOUR",
    }
    write_files(tmp_path / "src" / package, files)
    assert load_object(f"src/{package}/scores/r.py:value", "key") == 7
    assert load_object(f"src/{package}/scores/__init__.py:late", "key")() == 4


def test_a_package_is_one_and_the_same_by_relative_and_by_absolute_import(tmp_path):
    code = "import plugin_twice.state\nfrom . import state\nsame = state is plugin_twice.state"
    write_files(tmp_path / "src/plugin_twice", {"__init__.py": "", "state.py": "", "r.py": code})
    assert load_object("src/plugin_twice/r.py:same", "key") is True


def test_a_file_that_needs_nothing_of_its_package_does_not_import_it(tmp_path):
    write_files(tmp_path / "plugin_heavy", {"__init__.py": "import not_installed", "r.py": "value = 1"})
    assert load_object("plugin_heavy/r.py:value", "key") == 1


def test_relative_imports_work_in_a_folder_that_is_no_package(tmp_path):
    write_files(tmp_path, {"helper.py": "VALUE = 3", "r.py": "from .helper import VALUE"})
    assert load_object("r.py:VALUE", "key") == 3


def test_a_module_is_found_in_the_working_directory(tmp_path):
    (tmp_path / "plugin_module.py").write_text("class Outer:\n    inner = 4")
    assert load_object("plugin_module:Outer.inner", "key") == 4


def test_a_file_runs_once_until_it_is_edited(tmp_path):
    (tmp_path / "r.py").write_text("value = [1]")
    assert load_object("r.py:value", "key") is load_object("r.py:value", "key")
    (tmp_path / "r.py").write_text("value = [2]")
    assert load_object("r.py:value", "key") == [2]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gone.py:f", r"FileNotFoundError.*gone\.py"),
        ("r.py:f", r"ZeroDivisionError.*r\.py, line 2"),
        ("no_such_module:f", "ModuleNotFoundError"),
        ("json:nothing", "has no `nothing`"),
    ],
)
def test_a_mistake_names_the_key(tmp_path, path, message):
    (tmp_path / "r.py").write_text("\n1 / 0")
    with pytest.raises(UserError, match=rf"^the\.key.*{message}"):
        load_object(path, "the.key")
