"""The `decode` function of fastestdet.yaml."""

import torch

SIDE = 352


def decode(maps: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each cell of the grid has its objectness, a shift, a size and the classes' probabilities."""
    rows, columns = maps.shape[2:]
    objectness, shift, size, classes = maps.flatten(2).mT.split([1, 2, 2, maps.shape[1] - 5], -1)
    cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
    centre, half = (cells + shift.tanh()) / torch.tensor([columns, rows]), size.sigmoid() / 2
    return SIDE * torch.cat([centre - half, centre + half], -1), objectness**0.6 * classes**0.4
