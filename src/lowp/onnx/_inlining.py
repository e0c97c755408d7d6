"""Writing a model's own functions out in place of their calls.

onnx's inliner drops default attributes, skips a function that imports another opset, and has no limit on its result.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import onnx

from lowp.onnx._node import standard_domain, walk

MAX_NODES, MAX_BYTES = 250_000, 2**30  # that all calls together may write
MAX_DEPTH = 100  # of calls and subgraphs within each other

_Key = tuple[str, str, str]  # a function's domain, name and overload


class _Scope(NamedTuple):
    """What a body's names stand for in one call."""

    tensors: ChainMap[str, str]
    attributes: Mapping[str, onnx.AttributeProto]
    suffix: str  # for the names that it defines; empty outside all functions
    depth: int


def inline_functions(model: onnx.ModelProto) -> None:
    inliner, nodes = _Inliner(model), list(model.graph.node)
    _check_size(*inliner.size_of_calls(nodes))
    model.graph.ClearField("node")
    inliner.write(nodes, model.graph, _Scope(ChainMap(), {}, "", 0))
    model.ClearField("functions")


def _check_size(nodes: int, size: int) -> None:
    if nodes > MAX_NODES or size > MAX_BYTES:
        raise ValueError(
            f"the model's functions come to at least {nodes:,} nodes and {size:,} bytes when each call is written "
            f"out, but may come to at most {MAX_NODES:,} nodes and 1 GiB; use a Loop for what repeats"
        )


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the model's functions call themselves, or each other more than {MAX_DEPTH} deep")


def _key(node: onnx.NodeProto) -> _Key:
    return standard_domain(node.domain), node.op_type, node.overload


def _defined(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output)


def _version(op_type: str, domain: str, opset: int) -> int | None:
    """The opset in which this operator last changed, or None if onnx does not define it."""
    is_known = onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain).since_version if is_known else None


class _Inliner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._functions = {(standard_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[_Key, tuple[int, int]] = {}
        self._calls = itertools.count(1)
        self._nodes_written = self._bytes_written = 0
        inner = (attribute.g for node in walk(model.graph.node) for attribute in node.attribute)
        self._taken = {name for graph in (model.graph, *inner) for name in _defined(graph)}
        self._taken.update(name for node in walk(model.graph.node) for name in node.input)

    def size_of_calls(self, nodes: Iterable[onnx.NodeProto], depth: int = 0) -> tuple[int, int]:
        """The nodes and bytes that the calls among `nodes` will write, but for attributes that are passed on."""
        _check_depth(depth)
        called = [key for key in map(_key, walk(nodes)) if key in self._functions]
        for key in called:
            if key not in self._sizes:
                function = self._functions[key]
                self._import_opsets(function)
                count, size = self.size_of_calls(function.node, depth + 1)
                self._sizes[key] = count + len(list(walk(function.node))), size + function.ByteSize()
        return sum(self._sizes[key][0] for key in called), sum(self._sizes[key][1] for key in called)

    def _import_opsets(self, function: onnx.FunctionProto) -> None:
        """ONNX lets a function import other opsets than its model, if they have the same forms of its operators."""
        ours = {standard_domain(opset.domain): opset.version for opset in self._model.opset_import}
        theirs = {standard_domain(opset.domain): opset.version for opset in function.opset_import}
        for domain in theirs.keys() - ours.keys():
            self._model.opset_import.add(domain=domain, version=theirs[domain])
        for domain, op_type, _ in map(_key, walk(function.node)):
            if domain not in ours or theirs.get(domain, ours[domain]) == ours[domain]:
                continue
            if _version(op_type, domain, theirs[domain]) != _version(op_type, domain, ours[domain]):
                raise ValueError(
                    f"the model is not valid: its function {function.name!r} imports opset {theirs[domain]}, whose "
                    f"{op_type!r} is not that of the model's opset {ours[domain]}; give both the same opset"
                )

    def write(self, nodes: Iterable[onnx.NodeProto], target: onnx.GraphProto, scope: _Scope) -> None:
        _check_depth(scope.depth)
        for node in nodes:
            function = self._functions.get(_key(node))
            if function is None:
                self._copy(node, target.node.add(), scope)
            else:
                call = onnx.NodeProto()
                self._copy(node, call, scope)
                self._write_call(call, function, target, scope.depth + 1)

    def _write_call(
        self, call: onnx.NodeProto, function: onnx.FunctionProto, target: onnx.GraphProto, depth: int
    ) -> None:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ValueError(
                f"the model is not valid: it calls {function.name!r} with {len(call.input)} inputs and "
                f"{len(call.output)} outputs, but that function has {len(function.input)} and {len(function.output)}"
            )
        tensors = dict(itertools.zip_longest(function.input, call.input, fillvalue=""))
        results = [(formal, actual) for formal, actual in zip(function.output, call.output, strict=False) if actual]
        for formal, actual in results:
            tensors.setdefault(formal, actual)
        attributes = {attribute.name: attribute for attribute in call.attribute}
        scope = _Scope(ChainMap(tensors), attributes, f"__{next(self._calls)}", depth)
        self._define((name for node in function.node for name in node.output), scope)
        for default in function.attribute_proto:
            if default.name not in attributes:
                attributes[default.name] = onnx.AttributeProto()
                self._copy_attribute(default, attributes[default.name], scope)
        self.write(function.node, target, scope)
        for formal, actual in results:
            if tensors[formal] != actual:  # it is also an input, or an earlier output
                target.node.add(op_type="Identity", input=[tensors[formal]], output=[actual])

    def _define(self, names: Iterable[str], scope: _Scope) -> None:
        """Gives each a name in the innermost graph of `scope` that no other tensor of the model has."""
        own = scope.tensors.maps[0]
        for name in names:
            if name and name not in own and scope.suffix:
                unique = name + scope.suffix
                while unique in self._taken:
                    unique += f"_{len(self._taken)}"
                self._taken.add(unique)
                own[name] = unique

    def _copy(self, node: onnx.NodeProto, copy: onnx.NodeProto, scope: _Scope) -> None:
        copy.domain, copy.op_type, copy.overload = _key(node)
        copy.name = node.name and node.name + scope.suffix
        copy.input.extend(scope.tensors.get(name, name) for name in node.input)
        copy.output.extend(scope.tensors.get(name, name) for name in node.output)
        passed_nodes = 0
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                self._copy_attribute(attribute, copy.attribute.add(), scope)
            elif (given := scope.attributes.get(attribute.ref_attr_name)) is not None:
                copy.attribute.append(given)
                copy.attribute[-1].name = attribute.name
                passed_nodes += len(list(walk(given.g.node)))
        if scope.suffix:
            self._nodes_written += 1 + passed_nodes
            self._bytes_written += copy.ByteSize()
            _check_size(self._nodes_written, self._bytes_written)

    def _copy_attribute(self, attribute: onnx.AttributeProto, copy: onnx.AttributeProto, outer: _Scope) -> None:
        copy.CopyFrom(attribute)
        if not attribute.HasField("g"):
            return
        graph = copy.g
        scope = outer._replace(tensors=outer.tensors.new_child(), depth=outer.depth + 1)
        self._define(_defined(graph), scope)
        sparse_values = (sparse.values for sparse in graph.sparse_initializer)
        for named in (*graph.input, *graph.output, *graph.initializer, *sparse_values):
            named.name = scope.tensors.get(named.name, named.name)
        graph.ClearField("node")
        self.write(attribute.g.node, graph, scope)
