"""Orders that agree best with pairwise preferences: the weighted minimum feedback arc set, for a batch of graphs.

`margins[b, i, j]` = -`margins[b, j, i]` is by how much item i is preferred to item j. An order pays every positive
margin that it reverses, so the best order is the one with the largest sum of margins[i, j] over all i before j.
"""

import torch
from torch import Tensor

EXACT_ITEMS = 10  # the exact search takes 2^m m steps for each graph


def best_order(margins: Tensor) -> Tensor:
    """Item indices, best first: optimal up to `EXACT_ITEMS` items, and beyond that optimal among single moves."""
    return exact_order(margins) if margins.shape[1] <= EXACT_ITEMS else local_search(margins)


def exact_order(margins: Tensor) -> Tensor:
    """Dynamic programming over the sets of items that can fill the top of an order."""
    size, device = margins.shape[1], margins.device
    bits = 2 ** torch.arange(size, device=device)
    members = (torch.arange(2**size, device=device)[:, None] & bits) > 0
    orders = []
    for chunk in margins.split(max(1, 2**20 // 2**size)):
        value = chunk.new_zeros(len(chunk), 2**size)
        last = torch.zeros_like(value, dtype=torch.long)
        for count in range(1, size + 1):
            sets = (members.sum(1) == count).nonzero()[:, 0]
            # Ending a set with j is worth the best order of the others, plus their margins over j.
            totals = value[:, sets[:, None] ^ bits] + members[sets].to(chunk) @ chunk
            value[:, sets], last[:, sets] = totals.masked_fill(~members[sets], -torch.inf).max(2)
        remaining = torch.full((len(chunk), 1), 2**size - 1, device=device)
        backwards = []
        for _ in range(size):
            backwards.append(last.gather(1, remaining))
            remaining = remaining ^ bits[backwards[-1]]
        orders.append(torch.cat(backwards[::-1], dim=1))
    return torch.cat(orders)


def local_search(margins: Tensor) -> Tensor:
    """Sort by row sums, then move each item in turn to its best place until none moves. A pass takes m^2 steps."""
    order = margins.sum(2).argsort(dim=1, descending=True, stable=True)
    noise = 1e-9 * margins.flatten(1).amax(1)
    places = torch.arange(margins.shape[1], device=margins.device)
    active = torch.arange(len(margins), device=margins.device)
    while len(active):
        current, moved = order[active], torch.zeros_like(active, dtype=torch.bool)
        for item in range(len(places)):
            # cost[g]: the item's margins over those it would follow, were it put in the gap before place g.
            cost = torch.nn.functional.pad(margins[active, item].gather(1, current).cumsum(1), (1, 0))
            source = (current == item).nonzero()[:, 1:]
            least, gap = cost.min(1, keepdim=True)
            rows = ((cost.gather(1, source) - least)[:, 0] > noise[active]).nonzero()[:, 0]
            source, target = source[rows], gap[rows] - (gap[rows] > source[rows]).long()
            others = places - (places > target).long()
            taken_from = torch.where(places == target, source, others + (others >= source).long())
            current[rows], moved[rows] = current[rows].gather(1, taken_from), True
        order[active] = current
        active = active[moved]
    return order
