"""All that the tuner asks of a GPU. The tests put a simulated one in its place."""

import torch

from fastnoise._backends import cuda
from fastnoise._backends.cuda import driver, nvrtc
from fastnoise._torch.devices import raw_stream


class Gpu:
    most_draws = 32  # In one replay.

    def __init__(self):
        self.device, self.compiler = torch.device("cuda", 0), nvrtc.installed()
        card = torch.cuda.get_device_properties(0)
        self.name, self.arch = card.name, 10 * card.major + card.minor

    def load(self, variant, tuning, program):
        return cuda.load_with(
            driver.installed(), lambda *_: program, raw_stream, 0, variant, tuning
        )

    def works(self):
        """After a kernel has faulted, every call of CUDA's fails until the process ends."""
        try:
            torch.cuda.synchronize(self.device)
        except RuntimeError:
            return False
        return True

    def timer(self, work):
        """A function that replays `work` from a CUDA graph, and returns its microseconds."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            try:
                work()
            finally:
                graph.capture_end()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def microseconds():
            graph.replay()  # Keeps the GPU busy while the timed replay is sent.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1000

        return microseconds
