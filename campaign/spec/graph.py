"""Checks that need every stage: cycles, order and shared folders."""

from collections.abc import Mapping

import networkx

from campaign.spec.build import every_refusal
from campaign.spec.problems import Problems
from campaign.spec.stage import Stage
from campaign.spec.tree import Keys, locate


def parents_first(stages: Mapping[str, Stage], keys: Mapping[str, Keys], problems: Problems) -> list[str]:
    """The stages' names in an order in which they can run, and otherwise as they were written."""
    graph: networkx.DiGraph[str] = networkx.DiGraph()
    graph.add_nodes_from(stages)
    for stage in stages.values():
        for parent in sorted(stage.parents & stages.keys()):
            graph.add_edge(parent, stage.name)
            if stages[parent].is_template:
                problems.add(_edge_place(stage, parent, keys[stage.name]), every_refusal(parent))
    position = {name: index for index, name in enumerate(stages)}
    try:
        return list(networkx.lexicographical_topological_sort(graph, key=position.__getitem__))
    except networkx.NetworkXUnfeasible:
        cycle = [edge[0] for edge in networkx.find_cycle(graph)]
        members = " -> ".join([*cycle, cycle[0]])
        place = _edge_place(stages[cycle[0]], cycle[-1], keys[cycle[0]])
        problems.add(place, f"the stages form a cycle: {members}; remove one of these dependencies")
        return []


def _edge_place(stage: Stage, parent: str, keys: Keys) -> str:
    for name, source in stage.inputs.items():
        if source.stage == parent:
            return locate(keys, ["inputs", name])
    return locate(keys, ["after"])
