"""Categories, drawn in proportion to their weights."""

import torch

from .._engine.operation import Operation

# The input holds the weights. Their scores are int64 if they are float64, and otherwise float64.
RACE = Operation(
    "race", (torch.float64, torch.int64), lambda: (), lambda _: (), True, input_name="weights"
)
# The input holds each row's sum of shares, as int64, and the values are the points below it.
CHOICE = Operation("choice", (torch.int64,), lambda: (), lambda _: (), True, input_name="sums")
