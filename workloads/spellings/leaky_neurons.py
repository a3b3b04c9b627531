"""Leaky integrators with soft spikes and adaptation, as a Python loop over time."""

import torch
from torch import nn

batch = 77
steps = 61
neurons = 3001
dtype = torch.bfloat16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.leak = nn.Parameter(torch.randn(neurons))

    def forward(self, current):
        keep, spikes = self.leak.sigmoid(), []
        voltage = adaptation = torch.zeros(batch, neurons, device=current.device)
        for drive in current.unbind(0):
            voltage = keep * voltage + drive
            spike = torch.sigmoid(voltage - 1 - adaptation)
            voltage, adaptation = voltage - spike, 0.9 * adaptation + 0.1 * spike
            spikes.append(spike.to(current.dtype))
        return torch.stack(spikes)


def get_inputs():
    return [torch.randn(steps, batch, neurons, dtype=dtype)]
