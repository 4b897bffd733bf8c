"""Prints what is public in the paramserver on the path: `surface.py commands`, or MODULE."""

import importlib
import inspect
import json
import re
import sys

import paramserver

PLUGIN_NAMES = {"paramserver.app.tables.optimizers": ["Optimizer", "Slot"]}
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__getitem__", "__iter__"}
PROTOCOLS |= {"__call__", "__len__", "__contains__"}


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # a constructor inherited from a built-in class
        return None
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in found
        if each.name != "self"
    ]


def describe_class(name, cls, exported):
    found = {name: parameters(cls)}
    for base in cls.__mro__:
        if base in exported or base.__module__.split(".")[0] in ("builtins", "torch"):
            found[f"{name} is a {base.__name__}"] = None
        if not base.__module__.startswith("paramserver"):
            continue
        assigned = re.findall(r"\bself\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(base))
        for member in {*vars(base), *inspect.get_annotations(base), *assigned}:
            if not member.startswith("_") or member in PROTOCOLS:
                value = getattr(cls, member, None)
                found[f"{name}.{member}"] = parameters(value) if callable(value) else None
    if issubclass(cls, tuple):  # Callers unpack it, so it may not even grow.
        found[f"{name} unpacks to {cls._fields}"] = None
    return found


def describe_module(path):
    """Each name, member and base class, with its parameters if it can be called."""
    module, found = importlib.import_module(path), {}
    exported = {name: getattr(module, name) for name in PLUGIN_NAMES.get(path) or module.__all__}
    for name, value in exported.items():
        if inspect.isclass(value):
            found |= describe_class(name, value, list(exported.values()))
        else:
            found[name] = parameters(value) if callable(value) else None
    return found


def describe_command(path, command):
    """Each command, flag and argument, with what a command line depends on."""
    found, position = {path: {}}, 0
    for each in command.params:
        facts = {"required": each.required, "default": str(each.default), "values": each.nargs}
        if each.param_type_name == "argument":
            found[f"{path} <{position}>"] = facts
            position += 1
            continue
        facts |= {"switch": each.is_flag, "repeats": each.multiple}
        found |= {f"{path} {flag}": facts for flag in (*each.opts, *each.secondary_opts)}
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= describe_command(f"{path} {name}", subcommand)
    return found


def describe(what):
    if what != "commands":
        return describe_module(what)
    from typer.main import get_command

    from paramserver.app.cli import cli

    return describe_command("paramserver", get_command(cli))


if __name__ == "__main__":
    print(json.dumps({"package": paramserver.__file__, **describe(sys.argv[1])}))
