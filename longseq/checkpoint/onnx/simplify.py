"""Rewrites of jax2onnx's graphs for correctness, size and speed in onnxruntime."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, NodeProto, helper, numpy_helper

# A larger constant is computed when the graph is loaded, instead of being stored in the file.
_MAX_FOLDED_BYTES = 2**14

_SCATTER_ELEMENTS = """
scatter (float[] data, int64[] indices, float[] updates) => (float[] result)
<
    int64[1] zeros = {0}, int64[1] ones = {1}, int64[1] inferred = {-1},
    int64 zero = {0}, int64 one = {1}
>
{
    data_shape = Shape(data)
    index_depth = Shape<start = -1>(indices)
    row_shape = Slice(data_shape, zeros, index_depth)
    row_counts = ReduceProd(row_shape)
    row_count = Squeeze(row_counts)
    row_range = Range(zero, row_count, one)
    row_table = Reshape(row_range, row_shape)
    rows = GatherND(row_table, indices)
    matrix_shape = Concat<axis = 0>(row_counts, inferred)
    matrix = Reshape(data, matrix_shape)
    width = Shape<start = 1>(matrix)
    update_shape = Concat<axis = 0>(inferred, width)
    update_matrix = Reshape(updates, update_shape)
    row_vector = Reshape(rows, inferred)
    row_column = Unsqueeze(row_vector, inferred)
    column_shape = Concat<axis = 0>(ones, width)
    element_rows = Expand(row_column, column_shape)
    scattered = ScatterElements(matrix, element_rows, update_matrix)
    result = Reshape(scattered, data_shape)
}
"""


def iterate_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yields `graph` and all of its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iterate_graphs(attribute.g)


def rename_values(root: GraphProto, rename: Callable[[str], str]) -> None:
    for graph in iterate_graphs(root):
        for value in *graph.input, *graph.output, *graph.initializer, *graph.value_info:
            value.name = rename(value.name)
        for node in graph.node:
            node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)


def simplify_model(model: onnx.ModelProto) -> GraphProto:
    """Returns the equivalent graph, and modifies `model`."""
    for graph in iterate_graphs(model.graph):
        _replace_reducing_scatters(graph)
        _hoist_loop_invariants(graph)
        _expand_uniform_constants(graph)
        _remove_select_broadcasts(graph)
        _merge_reshapes(graph)
        _remove_unused_values(graph)
        _merge_equal_constants(graph)
    # onnxruntime's load time is superlinear in a graph's size, so each graph is optimized alone.
    # The basic level emits only standard operators.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.add_session_config_entry(
        "optimization.constant_folding_max_output_size_in_bytes", str(_MAX_FOLDED_BYTES)
    )
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory) / "optimized.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        root = onnx.load(options.optimized_model_filepath).graph
    for graph in iterate_graphs(root):
        _merge_equal_constants(graph)
        del graph.value_info[:]
        for node in graph.node:
            node.ClearField("name")
            node.ClearField("metadata_props")
    return root


def _collect_used_names(root: GraphProto) -> set[str]:
    graphs = list(iterate_graphs(root))
    output_names = {x.name for graph in graphs for x in graph.output}
    return output_names.union(*(node.input for graph in graphs for node in graph.node))


def _replace_uses(root: GraphProto, names: dict[str, str]) -> None:
    for graph in iterate_graphs(root):
        for node in graph.node:
            node.input[:] = [names.get(x, x) for x in node.input]


def _remove_unused_values(graph: GraphProto) -> None:
    used_names = {x.name for x in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if used_names.isdisjoint(node.output):
            del graph.node[index]
        else:
            subgraphs = (x.g for x in node.attribute if x.HasField("g"))
            used_names.update(node.input, *map(_collect_used_names, subgraphs))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]


def _merge_equal_constants(graph: GraphProto) -> None:
    names: dict[tuple, str] = {}
    replacements, output_names = {}, {x.name for x in graph.output}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        key = tensor.data_type, tuple(tensor.dims), numpy_helper.to_array(tensor).tobytes()
        if names.setdefault(key, tensor.name) != tensor.name and tensor.name not in output_names:
            replacements[tensor.name] = names[key]
            del graph.initializer[index]
    _replace_uses(graph, replacements)


def _merge_reshapes(graph: GraphProto) -> None:
    """Only the last of consecutive reshapes matters, since its target shape is explicit."""
    sources: dict[str, str] = {}
    for node in graph.node:
        if node.op_type in ("Reshape", "Squeeze", "Unsqueeze"):
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
        if node.op_type == "Reshape":
            node.input[0] = sources[node.output[0]]


def _replace_reducing_scatters(graph: GraphProto) -> None:
    """onnxruntime's ScatterND loses updates when two of its threads reduce into one element."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "ScatterND" and any(x.s != b"none" for x in node.attribute):
            replacement = _create_scatter_elements(node)
            graph.initializer.extend(replacement.initializer)
            del graph.node[index]
            for offset, new_node in enumerate(replacement.node):
                graph.node.insert(index + offset, new_node)


def _create_scatter_elements(node: NodeProto) -> GraphProto:
    graph = onnx.parser.parse_graph(_SCATTER_ELEMENTS)
    graph.node[-2].attribute.extend(node.attribute)
    outer_names = *node.input, *node.output
    names = dict(zip((x.name for x in (*graph.input, *graph.output)), outer_names, strict=True))
    rename_values(graph, lambda name: names.get(name, f"{node.output[0]}/{name}"))
    return graph


def _hoist_loop_invariants(graph: GraphProto) -> None:
    """Makes each Loop read its invariants, such as stacked weights, from the enclosing graph.

    jax2onnx carries them from one iteration to the next, and onnxruntime would copy them each time.
    """
    used_names = _collect_used_names(graph)
    for loop in (node for node in graph.node if node.op_type == "Loop"):
        body, outer_names = loop.attribute[0].g, {}
        copies = {x.output[0]: x for x in body.node if x.op_type == "Identity"}
        # The carried values follow 2 inputs of the loop and its body, and 1 output of the body.
        for index in reversed(range(len(loop.input) - 2)):
            name, copy = body.input[index + 2].name, copies.get(body.output[index + 1].name)
            if copy and copy.input[0] == name and loop.output[index] not in used_names:
                outer_names[name] = loop.input[index + 2]
                body.node.remove(copy)
                del loop.input[index + 2], loop.output[index]
                del body.input[index + 2], body.output[index + 1]
        _replace_uses(body, outer_names)


def _expand_uniform_constants(graph: GraphProto) -> None:
    """Stores a large constant with equal elements as a scalar that Expand broadcasts."""
    for tensor in list(graph.initializer):
        array, name = numpy_helper.to_array(tensor), tensor.name
        if array.size > 16 and array.tobytes() == array.flat[0].tobytes() * array.size:
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(array.flat[0]), f"{name}_element"))
            graph.initializer.append(
                numpy_helper.from_array(np.array(array.shape), f"{name}_shape")
            )
            graph.node.insert(0, helper.make_node("Expand", [tensor.name, f"{name}_shape"], [name]))


def _remove_select_broadcasts(graph: GraphProto) -> None:
    """JAX broadcasts each operand of a select to its result's shape. Where needs only one."""
    sources = {x.output[0]: x.input[0] for x in graph.node if x.op_type == "Expand"}
    shapes = {x.name: x.type.tensor_type.shape for x in (*graph.input, *graph.value_info)}
    for node in graph.node:
        if node.op_type == "Where" and node.output[0] in shapes:
            full_inputs = [x for x in node.input if shapes.get(x) == shapes[node.output[0]]]
            if full_inputs:
                kept = min(full_inputs, key=sources.__contains__)
                node.input[:] = [x if x == kept else sources.get(x, x) for x in node.input]
