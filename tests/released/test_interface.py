"""A program written against release 0.2.0 keeps working. The lists were written by that release."""

import inspect
import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import typer

from cl33.audit import fixtures
from cl33.cli import app
from cl33.report.schema import Report
from tests.support import audit, cl33

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface-0.2.0.json").read_text("utf-8"))


def test_every_module_imports_at_its_old_path():
    assert all(map(import_module, RELEASED["modules"]))
    assert import_module("cl33.bundle.subject") is import_module("cl33.runtime.subject")
    assert import_module("cl33.bundle.foreign.binder").__name__.startswith("cl33.binding")


@pytest.mark.parametrize(("name", "parameters"), RELEASED["signatures"].items())
def test_a_public_name_takes_the_arguments_that_it_took(name, parameters):
    module, _, path = name.partition(":")
    found = reduce(getattr, path.split("."), import_module(module))
    if parameters is None:
        return
    signature = inspect.signature(found)
    old = [word for word in parameters.split(", ") if word and not word.startswith("*")]
    names = {word: word.partition(" ")[0].rstrip("=") for word in old}
    positional = [names[word] for word in old if "(keyword)" not in word]
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(**dict.fromkeys(names.values()))
    signature.bind(**{names[word]: None for word in old if "=" not in word})


def test_every_command_keeps_its_flags():
    commands = typer.main.get_command(app).commands
    for name, flags in RELEASED["commands"].items():
        assert set(flags) <= {flag for option in commands[name].params for flag in option.opts}


def test_the_plugin_keeps_its_options_and_fixtures():
    listed = cl33("audit", "-h").out
    assert [flag for flag in RELEASED["audit_options"] if flag not in listed] == []
    assert [name for name in RELEASED["fixtures"] if not hasattr(fixtures, name)] == []


def test_the_report_keeps_its_keys():
    schema = Report.model_json_schema()
    tables = {"Report": schema, **schema["$defs"]}
    for name, keys in RELEASED["report_keys"].items():
        assert set(keys) <= tables[name]["properties"].keys()


def test_every_node_id_still_names_its_test(released_bundle):
    old = (HERE / "node-ids-0.2.0.txt").read_text("utf-8").split()
    listed = audit(released_bundle, "--device=cpu", "--collect-only", "-q").out.split()
    assert len(old) > 70 and set(old) <= set(listed)
