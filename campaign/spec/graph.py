"""Checks that need every stage: cycles and order."""

from collections.abc import Mapping, Sequence

import networkx

from campaign.spec.build import every_refusal
from campaign.spec.problems import Problems
from campaign.spec.stage import Stage
from campaign.spec.tree import Keys, locate


def parents_first(
    stages: Mapping[str, Sequence[Stage]], keys: Mapping[str, Keys], problems: Problems
) -> list[str]:
    """The stages' names in an order in which they can run, and otherwise as they were written.

    Each stage is given once for each combination of its matrix.
    """
    graph: networkx.DiGraph[str] = networkx.DiGraph()
    graph.add_nodes_from(stages)
    for name, forms in stages.items():
        parents = {parent.partition("@")[0] for stage in forms for parent in stage.parents}
        for parent in sorted(parents & stages.keys()):
            graph.add_edge(parent, name)
            if any(stage.is_template for stage in stages[parent]):
                problems.add(_edge_place(forms[0], parent, keys[name]), every_refusal(parent))
    position = {name: index for index, name in enumerate(stages)}
    try:
        return list(networkx.lexicographical_topological_sort(graph, key=position.__getitem__))
    except networkx.NetworkXUnfeasible:
        cycle = [edge[0] for edge in networkx.find_cycle(graph)]
        members = " -> ".join([*cycle, cycle[0]])
        place = _edge_place(stages[cycle[0]][0], cycle[-1], keys[cycle[0]])
        problems.add(place, f"the stages form a cycle: {members}; remove one of these dependencies")
        return []


def _edge_place(stage: Stage, parent: str, keys: Keys) -> str:
    for name, source in stage.inputs.items():
        if parent in source.stages:
            return locate(keys, ["inputs", name])
    return locate(keys, ["after"])
