"""Describes what users' programs rely on. At a release, run it to add to released.json."""

import enum
import inspect
import json
from pathlib import Path

import typer

import elastic_comm as ec
from elastic_comm import cli
from elastic_comm.proto import control_pb2, telemetry_pb2

RELEASED = Path(__file__).with_name("released.json")


def commands():
    return typer.main.get_command(cli._application()).commands


def _parameters(name, function):
    """One fact for each way to call it, so that a new optional parameter takes none away."""
    parameters = list(inspect.signature(function).parameters.values())
    for position, each in enumerate(parameters):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name}: argument {position} is {each.name}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{name}: takes {'**' * (each.kind is each.VAR_KEYWORD)}{each.name}"
        if each.default is not each.empty:
            yield f"{name}: {each.name} is optional"
    plain = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    yield f"{name}: needs {[each.name for each in plain if each.default is each.empty]}"


def _python(name, value, is_made_by_users=False):
    yield name
    if isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif inspect.isclass(value) and issubclass(value, BaseException):
        yield from (f"{name}: is a {base.__name__}" for base in value.__mro__[1:-1])
    elif inspect.isclass(value):
        if is_made_by_users:
            yield from _parameters(name, value)
        for member, each in inspect.getmembers(value):
            if not member.startswith("_"):
                yield from _python(f"{name}.{member}", each)
    elif inspect.isfunction(value):
        yield from _parameters(name, value)


def _messages(descriptors):
    for message in descriptors:
        for field in message.fields:
            kind = field.message_type or field.enum_type
            kind = kind.full_name if kind else field.type
            yield f"{field.full_name} = {field.number}, {kind}{'[]' * field.is_repeated}"
        yield from _enums(message.enum_types)
        yield from _messages(message.nested_types)


def _enums(descriptors):
    for kind in descriptors:
        yield from (f"{kind.full_name}.{each.name} = {each.number}" for each in kind.values)


def _rpcs(file):
    yield from _messages(file.message_types_by_name.values())
    yield from _enums(file.enum_types_by_name.values())
    for service in file.services_by_name.values():
        for rpc in service.methods:
            request = "stream " * rpc.client_streaming + rpc.input_type.name
            reply = "stream " * rpc.server_streaming + rpc.output_type.name
            yield f"{rpc.full_name}({request}) -> {reply}"


def facts():
    from elastic_comm import torch as layer

    found = []
    for name in ec.__all__:
        found += _python(name, getattr(ec, name), name == "Config")
    for name in layer._MODULES:
        found += _python(f"torch.{name}", getattr(layer, name), not name.endswith("Step"))
    for name, command in commands().items():
        options = [each for each in command.params if each.param_type_name == "option"]
        found.append(f"elastic-comm {name}")
        found += (f"elastic-comm {name} {o}" for e in options for o in (*e.opts, *e.secondary_opts))
    for module in (control_pb2, telemetry_pb2):
        found += _rpcs(module.DESCRIPTOR)
    return set(found)


def released():
    return set(json.loads(RELEASED.read_text()))


if __name__ == "__main__":
    RELEASED.write_text(json.dumps(sorted(released() | facts()), indent=0) + "\n")
