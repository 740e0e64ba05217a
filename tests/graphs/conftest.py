import pytest
import torch


@pytest.fixture
def captured():
    """Capture a function, and return the graph and the function's results."""

    def capture(work, **options):
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph, **options):
            results = work()
        return graph, results

    return capture
