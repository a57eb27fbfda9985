"""The networks that are built here, with seeded random weights."""

import itertools

import torch
from torch import nn


def dense_layers(widths, activation):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return layers[:-1]


def policy():
    return nn.Sequential(*dense_layers([64, 128, 128, 8], nn.Tanh))


def lenet():
    convolutions = [nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)]
    features = [part for convolution in convolutions for part in (convolution, nn.ReLU(), nn.MaxPool2d(2))]
    return nn.Sequential(*features, nn.Flatten(), *dense_layers([400, 120, 84, 10], nn.ReLU))


class UnrolledLayer(nn.Module):
    """An LSTM layer as a Python loop, which exports as a copy of the cell for each step."""

    def __init__(self, width):
        super().__init__()
        self.input_gates, self.state_gates = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)

    def forward(self, frames):
        states, memory = [frames[0].new_zeros(frames[0].shape)], frames[0].new_zeros(frames[0].shape)
        for frame in frames:
            write, keep, candidate, emit = (self.input_gates(frame) + self.state_gates(states[-1])).chunk(4, -1)
            memory = torch.sigmoid(keep) * memory + torch.sigmoid(write) * torch.tanh(candidate)
            states.append(torch.sigmoid(emit) * torch.tanh(memory))
        return states[1:]


class UnrolledStack(nn.Sequential):
    def forward(self, sequence):
        return torch.stack(super().forward(sequence.unbind()))


def unrolled_lstm():
    return UnrolledStack(UnrolledLayer(256), UnrolledLayer(256))


def bidirectional_lstm():
    return nn.LSTM(256, 256, 2, bidirectional=True)
