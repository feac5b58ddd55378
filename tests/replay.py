"""Graph capture that a test can use on any device."""

import torch


def captured(device, work):
    """A function that replays `work` and returns its results. On a CPU it just runs it again."""
    if device == "cpu":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()

    def replay():
        graph.replay()
        return results

    return replay


def start_cublas(device):
    """The reference kernel uses cuBLAS, which cannot start during a capture."""
    torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
