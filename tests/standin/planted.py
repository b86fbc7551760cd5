"""Objectives with the slips that a CPU forgives."""

import torch

from recipe_components.objectives import NextToken


class ForgetsTheDevice(NextToken):
    def loss(self, output, target):
        loss, sums = super().loss(output, target)
        return (loss * torch.tensor([0.25, 0.75])).sum(), sums


class UsesDoubles(NextToken):
    def loss(self, output, target):
        loss, sums = super().loss(output, target)
        return loss.double().float(), sums


class ReadsEachWeight(NextToken):
    def loss(self, output, target):
        loss, sums = super().loss(output, target)
        return loss, sums | {"largest": max(weight.max().item() for weight in self.model.parameters())}
