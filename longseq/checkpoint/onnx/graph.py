"""Assembles graphs with static shapes into one model with a dynamic batch size and length.

    for each example:
        remove its padding, and pad it to max_length
        compute its features and its bucket
        run the graph of that bucket
        move each token's outputs to the token's index in the input

All buckets share one copy of the weights.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from longseq.checkpoint.onnx.lowering import OPSET
from longseq.checkpoint.onnx.simplify import rename_values

INPUT_NAMES = "input_ids", "attention_mask"
_IR_VERSION = 10


class OutputSpec(NamedTuple):
    """A float32 output. `shape` excludes the batch axis, and the length axis if `is_per_token`."""

    name: str
    is_per_token: bool
    shape: tuple[int, ...]


class _GraphBuilder:
    """Collects the nodes of one graph. Names are unique among builders that share `counter`."""

    def __init__(self, counter: Iterator[int]) -> None:
        self.counter = counter
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []

    def create_name(self, stem: str) -> str:
        return f"{stem}_{next(self.counter)}"

    def add_nodes(self, op_type: str, inputs: Sequence[Any], count: int, **options: Any) -> list:
        """Adds one node with `count` outputs. An input is a name, or the value of a constant."""
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        outputs = [self.create_name(op_type) for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, **options))
        return outputs

    def add_node(self, op_type: str, *inputs: Any, **options: Any) -> str:
        return self.add_nodes(op_type, inputs, 1, **options)[0]

    def inline_graph(self, graph: GraphProto, inputs: Sequence[str]) -> list[str]:
        """Adds the nodes of `graph`, which it modifies, and returns the names of its outputs."""
        names = collections.defaultdict(lambda: self.create_name("v"), {"": ""})
        names.update(zip((x.name for x in graph.input), inputs, strict=True))
        rename_values(graph, names.__getitem__)
        self.nodes += graph.node
        self.initializers += graph.initializer
        # A subgraph cannot return a value of an outer graph, or one value twice.
        return [self.add_node("Identity", x.name) for x in graph.output]

    def build_graph(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> GraphProto:
        name = self.create_name("graph")
        return helper.make_graph(self.nodes, name, inputs, outputs, self.initializers)

    def _add_constant(self, value: Any) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(value), self.create_name("c")))
        return self.initializers[-1].name


def _describe_floats(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]


def _add_switch(
    builder: _GraphBuilder, index: str, cases: list[tuple[int, GraphProto]], inputs: list[str]
) -> list[str]:
    """Runs the graph in `cases` that is paired with the value of `index`, by bisection."""
    if len(cases) == 1:
        return builder.inline_graph(cases[0][1], inputs)
    middle, branches = len(cases) // 2, {}
    for name, half in ("then_branch", cases[:middle]), ("else_branch", cases[middle:]):
        branch = _GraphBuilder(builder.counter)
        outputs = _add_switch(branch, index, half, inputs)
        branches[name] = branch.build_graph([], _describe_floats(outputs))
    is_lower = builder.add_node("Less", index, np.int32(cases[middle][0]))
    return builder.add_nodes("If", [is_lower], len(outputs), **branches)


def _build_example_graph(
    body: _GraphBuilder,
    feature_graph: GraphProto,
    bucket_graphs: Sequence[GraphProto],
    weights: list[str],
    specs: Sequence[OutputSpec],
    max_length: int,
) -> GraphProto:
    """Returns the body of the loop over the batch."""
    add = body.add_node
    ids, mask = (add("Gather", name, "example_index") for name in INPUT_NAMES)
    mask = add("Cast", mask, to=TensorProto.BOOL)
    tokens = add("Compress", add("Cast", ids, to=TensorProto.INT32), mask)
    token_count = add("Shape", tokens)
    # ONNX has no assertions. This node fails on a negative size, and the error has its name.
    padding = add(
        "ConstantOfShape",
        add("Sub", np.int64(max_length), token_count),
        value=numpy_helper.from_array(np.zeros(1, np.int32)),
        name=f"an example has more than max_length={max_length} tokens",
    )
    padded_ids = add("Reshape", add("Concat", tokens, padding, axis=0), [max_length])
    feature_inputs = padded_ids, add("Cast", add("Squeeze", token_count), to=TensorProto.INT32)
    bucket_index, *features = body.inline_graph(feature_graph, feature_inputs)
    outputs = _add_switch(body, bucket_index, list(enumerate(bucket_graphs)), features + weights)

    counts = add("CumSum", add("Cast", mask, to=TensorProto.INT64), np.int64(0))
    token_indices = add("Max", add("Sub", counts, np.int64(1)), np.int64(0))
    for index, spec in enumerate(specs):
        if spec.is_per_token:
            shape = [-1] + [1] * len(spec.shape)
            scale = add("Reshape", add("Cast", mask, to=TensorProto.FLOAT), shape)
            outputs[index] = add("Mul", add("Gather", outputs[index], token_indices), scale)
    describe = helper.make_tensor_value_info
    return body.build_graph(
        [describe("example_index", TensorProto.INT64, []), describe("loop", TensorProto.BOOL, [])],
        [describe(add("Identity", "loop"), TensorProto.BOOL, []), *_describe_floats(outputs)],
    )


def assemble_model(
    feature_graph: GraphProto,
    bucket_graphs: Sequence[GraphProto],
    weights: Mapping[str, np.ndarray],
    specs: Sequence[OutputSpec],
    max_length: int,
) -> onnx.ModelProto:
    """Returns the model, and modifies the graphs.

    Args:
      feature_graph: maps one example's [max_length] ids and its token count to its bucket index,
        followed by its features.
      bucket_graphs: each maps the features, followed by `weights`, to the outputs in `specs`.
    """
    main = _GraphBuilder(itertools.count())
    add = main.add_node
    batch_size = add("Gather", add("Shape", INPUT_NAMES[0]), np.int64(0))
    # onnxruntime would keep a transposed or packed copy of a constant weight for each bucket.
    # Reshaping by a value that it cannot fold prevents that, and copies nothing.
    zero = add("Min", batch_size, np.int64(0))
    weight_names = [
        add("Reshape", name, add("Add", np.array(x.shape, np.int64), zero))
        for name, x in weights.items()
    ]
    body = _build_example_graph(
        _GraphBuilder(main.counter), feature_graph, bucket_graphs, weight_names, specs, max_length
    )
    names = [spec.name for spec in specs]
    main.nodes.append(helper.make_node("Loop", [batch_size, ""], names, body=body))
    describe, axes = helper.make_tensor_value_info, ("batch_size", "sequence_length")
    graph = main.build_graph(
        [describe(name, TensorProto.INT64, axes) for name in INPUT_NAMES],
        [describe(x.name, TensorProto.FLOAT, axes[: 1 + x.is_per_token] + x.shape) for x in specs],
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="longseq",
    )
    for name, x in weights.items():
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(np.asarray(x), name))
    return model
