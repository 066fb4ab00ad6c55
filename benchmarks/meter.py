"""Counts a generator's passes, and times every model that runs, without waiting for a GPU."""

import time
from contextlib import contextmanager
from unittest import mock

import torch
from transformers import PreTrainedModel


class Meter:
    def __init__(self, generator):
        self.generator = generator
        self.passes = 0
        self.spans = []  # the start and end of each outermost call of a model
        self.is_inside = False

    @contextmanager
    def running(self):
        def call(model, *args, **kwargs):
            if self.is_inside:
                return torch.nn.Module.__call__(model, *args, **kwargs)
            self.passes += model is self.generator
            self.is_inside, start = True, self._now()
            try:
                return torch.nn.Module.__call__(model, *args, **kwargs)
            finally:
                self.is_inside = False
                self.spans.append((start, self._now()))

        with mock.patch.object(PreTrainedModel, "__call__", call):
            yield self

    def seconds(self):
        """Inside the models, a scorer's included. On a GPU, ask only after a sync."""
        if self.generator.device.type == "cuda":
            return sum(start.elapsed_time(end) for start, end in self.spans) / 1000
        return sum(end - start for start, end in self.spans)

    def _now(self):
        if self.generator.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.generator.device))
        return event
