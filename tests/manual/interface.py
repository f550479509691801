"""Describes what users' programs rely on. At a release, run it to add to released.json.

A fact is a line of text. Most are promises, which break programs by going. A fact that ends in
"is required" is a demand, which breaks them by coming.
"""

import __future__

import ast
import dis
import enum
import functools
import inspect
import itertools
import json
import re
import sys
import urllib.request
from pathlib import Path

import typer
from manual_pages import PAGES, ROOT

import elastic_comm as ec
from elastic_comm import cli, cuda
from elastic_comm.proto import control_pb2, telemetry_pb2

RELEASED = Path(__file__).with_name("released.json")
REQUIRED = " is required"
# The manual has these words, but for something else.
_UNDOCUMENTED = re.compile(
    r"(Config\.load|Child\.window|torch\.Elastic\.(exact|model|optimizer))\b"
)


def commands():
    return typer.main.get_command(cli._application()).commands


@functools.cache
def _sources():
    return [path.read_text() for path in sorted((ROOT / "elastic_comm").rglob("*.py"))]


def window_class():
    """Its module needs CuPy, so the class statement runs alone, wherever in the package it is."""
    [source] = [text for text in _sources() if "def wait_signal(" in text]
    [node] = [each for each in ast.parse(source).body if getattr(each, "name", "") == "Window"]
    names = {}
    exec(
        compile(ast.Module([node], []), "Window", "exec", __future__.annotations.compiler_flag),
        names,
    )
    return names["Window"]


def public_objects():
    """By the names that facts give them. The classes of PyTorch's steps have no public names."""
    from elastic_comm import torch as layer

    return {name: getattr(ec, name) for name in ec.__all__} | {
        "Window": window_class(),
        "cuda.header": cuda.header,
        "torch.Elastic": layer.Elastic,
        "torch.Replicas": layer.Replicas,
        "torch.Elastic.step": layer.ElasticStep,
        "torch.Replicas.step": layer.ReplicaStep,
    }


def _assigned_to_self(function):
    for before, each in itertools.pairwise(dis.get_instructions(inspect.unwrap(function))):
        # Since Python 3.13, one instruction may load two names.
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if each.opname == "STORE_ATTR" and loaded == ("self",):
            yield each.argval


def members(kind):
    """The public members of a class. An attribute of its instances has the value None."""
    found = {}
    for base in kind.__mro__:
        found |= dict.fromkeys(inspect.get_annotations(base))
        for function in filter(inspect.isfunction, vars(base).values()):
            found |= dict.fromkeys(_assigned_to_self(function))
    found |= dict(inspect.getmembers(kind))
    return {name: value for name, value in found.items() if not name.startswith("_")}


def _parameters(name, function):
    """One fact for each way to call it, so that a new optional parameter takes none away."""
    parameters = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            yield f"{name}: takes further keywords"
            continue
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name}: {each.name} is argument {position}"
        yield f"{name}: {each.name} is a keyword"
        if each.default is each.empty:
            yield f"{name}: {each.name}{REQUIRED}"
        else:
            yield f"{name}: {each.name} defaults to {each.default!r}"


def python_facts(name, value):
    yield name
    if isinstance(value, enum.EnumMeta):
        yield from (f"{name}: may be {member.value!r}" for member in value)
    elif inspect.isclass(value) and issubclass(value, BaseException):
        yield from (f"{name}: is a {base.__name__}" for base in value.__mro__[1:-2])
    elif inspect.isclass(value):
        if name in ("Config", "torch.Elastic", "torch.Replicas"):  # Users make no others.
            yield from _parameters(name, value)
        for method in ("__enter__", "__await__"):
            if hasattr(value, method):
                yield f"{name}: has {method}"
        for member, each in members(value).items():
            yield from python_facts(f"{name}.{member}", each)
    elif inspect.isfunction(value):
        yield from _parameters(name, value)


def _device_facts():
    public = re.search(r"^class Window \{(.*?)^ private:", cuda.header(), re.MULTILINE | re.DOTALL)[
        1
    ]
    for method in re.findall(r"__device__ (.*?\))", public):
        yield f"elastic::Window: {method}"


def _command_facts():
    for name, command in commands().items():
        yield f"elastic-comm {name}"
        for option in command.params:
            if option.param_type_name == "option":
                for flag in (*option.opts, *option.secondary_opts):
                    yield f"elastic-comm {name} {flag}"
                    if option.default:
                        default = getattr(option.default, "value", option.default)
                        yield f"elastic-comm {name} {flag}: defaults to {default}"


def _scrape(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics") as page:
        return page.read().decode()


def _scrape_own_port(comm, port):
    return _scrape(f"127.0.0.1:{port}")


def _metric_facts():
    """A real job gives the names. Those that only a GPU's path registers come from the source."""
    from support.services import ControllerProcess, free_port
    from support.workers import LONG_TIMEOUTS, Job

    with (
        ControllerProcess("--metrics-port", 0) as controller,
        Job(controller.address, **LONG_TIMEOUTS) as job,
    ):
        port = free_port()
        [text] = job.run(1, _scrape_own_port, port, metrics_port=port)
        text += _scrape(controller.metrics_address)
    names = set(re.findall(r"^# TYPE (elastic_comm_\w+)", text, re.MULTILINE))
    made = r'(Counter|Gauge|Histogram|Summary)\(\s*"(elastic_comm_\w+)"'
    for kind, name in re.findall(made, "\n".join(_sources())):
        names.add(name + "_total" * (kind == "Counter"))
    return {f"metric {name}" for name in names}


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
    """All that the code offers, documented or not."""
    found = {*_device_facts(), *_command_facts(), *_metric_facts()}
    for name, value in public_objects().items():
        found.update(python_facts(name, value))
    for module in (control_pb2, telemetry_pb2):
        found.update(_rpcs(module.DESCRIPTOR))
    return found


@functools.cache
def _words_in_code():
    text = "\n".join(page.read_text() for page in PAGES)
    code = " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))
    return set(re.findall(r"\w+", code)) | set(re.findall(r"(?<![\w-])-[\w-]+", code))


def is_documented(fact):
    """Whether the manual names its subject. The files in proto/ document the RPCs themselves."""
    subject, words = fact.partition(": ")[0], _words_in_code()
    if fact.startswith(control_pb2.DESCRIPTOR.package + "."):
        return True
    if fact.startswith("metric "):
        name = fact.removeprefix("metric ")
        return not words.isdisjoint({name, name.removeprefix("elastic_comm_")})
    name = re.split(r"[ .:]", subject)[-1]
    return (name in words or name in ec.__all__) and not _UNDOCUMENTED.match(subject)


def breaks(before, now):
    """The promises that have gone, and the new demands on what existed before."""
    gone = {fact for fact in before - now if not fact.endswith(REQUIRED)}
    demands = {fact for fact in now - before if fact.endswith(REQUIRED)}
    return sorted(gone | {fact for fact in demands if fact.partition(": ")[0] in before})


def released():
    return set(json.loads(RELEASED.read_text()))


if __name__ == "__main__":
    sys.path.append(str(ROOT / "tests"))
    offered = facts()
    if broken := breaks(released(), offered):
        sys.exit("\n".join(["This release would break programs:", *broken]))
    RELEASED.write_text(json.dumps(sorted(filter(is_documented, offered)), indent=0) + "\n")
