"""The package's graph of imports. `make lint` checks its layers."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_modules_import_each_other_in_a_circle():
    """The graph includes the imports inside functions and those under TYPE_CHECKING."""
    graph = grimp.build_graph("detox", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in sorted(graph.modules)}
    assert "detox.runs.recipe" in imports["detox.jobs.run"]
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        _, circle = error.args
        pytest.fail(" imports ".join(reversed(circle)))
