"""A model as the reader leaves it: checked, sorted, and free of protobuf's messages.

The pickles of 0.1.0 hold these tuples by position, so a new field goes last and has a default.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypedDict

import numpy as np

# A free length is its name, or UNNAMED.
DeclaredShape: TypeAlias = tuple[int | str, ...]
UNNAMED = "?"
Attribute: TypeAlias = "int | float | str | np.ndarray | OnnxGraph | list[Attribute]"


class TensorType(NamedTuple):
    """What a file declares of a value. None stands for what it leaves open."""

    dtype: np.dtype | None
    shape: DeclaredShape | None


UNDECLARED = TensorType(None, None)


class MetadataFields(TypedDict, total=False):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class OnnxNode(NamedTuple):
    operator: str  # with its domain, unless that is the standard one
    name: str
    inputs: list[str]  # "" for an omitted input; the outer values that its subgraphs read come last
    outputs: list[str]
    attributes: dict[str, Attribute]
    opset: int = 0  # a local function has its own; 0 stands for the model's
    decides: bool = False  # a length or an index; see execution/deciding.py

    @property
    def subgraphs(self) -> dict[str, OnnxGraph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, OnnxGraph)}

    @property
    def origin(self) -> str:
        """How an error names the node."""
        return f"{self.operator} node {self.name!r}"


class OnnxGraph(NamedTuple):
    """The main graph, or a subgraph. A subgraph's `inputs` are the outer values that it reads."""

    opset: int
    inputs: dict[str, TensorType]
    outputs: list[str]
    weights: dict[str, np.ndarray]
    nodes: list[OnnxNode]  # in topological order
    # The pickles of 0.1.0 have none of these.
    output_types: Sequence[TensorType] = ()
    metadata: MetadataFields | None = None
    parameters: Sequence[tuple[str, int]] = ()  # of a loop's body, each with its declared rank

    def all_nodes(self) -> Iterator[OnnxNode]:
        """Yield the nodes, and those of their subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.all_nodes()
