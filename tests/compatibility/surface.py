"""What users can name in whichever embedserve is imported, as facts: a name and its value.

As a program, it prints them as JSON. A later version may add facts, but must keep these.
"""

import enum
import importlib
import inspect
import json
import pkgutil
import typing

import typer.main

import embedserve.v1
from embedserve.cli.app import app
from embedserve.cluster.local import LocalServer
from embedserve.server.config import Config

PACKAGES = ["embedserve", "embedserve.torch", "embedserve.formats", "embedserve_kernels"]
# Users get these from a call, so their constructors are internal.
HANDLES = {"Table", "Writer", "AsyncTable", "AsyncWriter"}
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__"}


def python_facts():
    yield from object_facts("LocalServer", LocalServer)
    conformance = importlib.import_module("embedserve_kernels.conformance")
    for package in [*map(importlib.import_module, PACKAGES), conformance]:
        for name in package.__all__:
            yield from object_facts(f"{package.__name__}.{name}", getattr(package, name))


def object_facts(name, value):
    yield name, "exists"
    if typing.get_origin(value) is typing.Literal:
        yield from ((f"{name} may be {choice!r}", True) for choice in typing.get_args(value))
    elif inspect.isfunction(value):
        yield from signature_facts(name, value)
    elif inspect.isclass(value):
        yield from class_facts(name, value)


def class_facts(name, cls):
    if issubclass(cls, Exception):
        yield from ((f"{name} is a {base.__name__}", True) for base in cls.__mro__)
        if issubclass(cls, embedserve.Error):
            yield f"{name}'s status and reason", [cls.status_name, cls.reason]
        return
    if cls.__name__ not in HANDLES and not issubclass(cls, enum.Enum):
        yield from signature_facts(name, cls)
    own = [base for base in cls.__mro__ if base.__module__.startswith("embedserve")]
    for member in {member for base in own for member in vars(base)}:
        if member in PROTOCOLS:
            yield f"{name}.{member}", "exists"
        elif not member.startswith("_"):
            yield from object_facts(f"{name}.{member}", getattr(cls, member))


def signature_facts(name, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes {parameter.kind.description} arguments", True
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name}): position", position
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            default = "a function" if inspect.isfunction(parameter.default) else parameter.default
            yield f"{name}({parameter.name}): default", repr(default)
    yield f"{name} requires", required


def command_facts(name, command):
    yield name, "exists"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        yield f"{name}: argument {position}", [argument.nargs, argument.required]
    for option in (each for each in command.params if each not in arguments):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{name} {flag}", [option.is_flag, option.envvar, repr(option.default)]
    yield f"{name} requires", sum(each.required for each in command.params)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {word}", subcommand)


def command_line_facts():
    yield from command_facts("embedserve", typer.main.get_command(app))
    yield from ((f"setting {key}", "exists") for key in Config.model_fields)


def proto_facts():
    for module in pkgutil.iter_modules(embedserve.v1.__path__, "embedserve.v1."):
        yield module.name, "exists"
        if module.name.endswith("_pb2"):
            file = importlib.import_module(module.name).DESCRIPTOR
            for message in file.message_types_by_name.values():
                yield f"{module.name}.{message.name}", "exists"
                yield from message_facts(message)
            yield from enum_facts(file.enum_types_by_name.values())
            for service in file.services_by_name.values():
                for rpc in service.methods:
                    types = [rpc.input_type.full_name, rpc.output_type.full_name]
                    yield rpc.full_name, [*types, rpc.client_streaming, rpc.server_streaming]


def message_facts(message):
    for field in message.fields:
        named_type = field.message_type or field.enum_type
        kind = named_type.full_name if named_type else field.type
        yield field.full_name, [field.number, kind, field.is_repeated, field.has_presence]
    yield from enum_facts(message.enum_types)
    for nested in message.nested_types:
        yield from message_facts(nested)


def enum_facts(enums):
    for each in enums:
        yield from ((f"{each.full_name}.{value.name}", value.number) for value in each.values)


FACTS = {"python": python_facts, "command line": command_line_facts, "protos": proto_facts}

if __name__ == "__main__":
    print(json.dumps({area: dict(facts()) for area, facts in FACTS.items()}))
