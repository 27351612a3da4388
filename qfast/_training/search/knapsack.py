"""The multiple-choice knapsack: one column from each row, with the least harm for a budget."""

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.int64]
Harms = NDArray[np.float64]
Choice = NDArray[np.intp]

# The most partial choices to keep, over all rows. Below this the result is the best there is.
_MOST_STATES = 1 << 22


def best_choice(costs: Costs, harms: Harms, budget: int) -> list[int]:
    """The cheapest choice must be within the budget. Of equal harms, the cheaper wins."""
    rows = np.arange(len(costs))
    least = costs.min(1, keepdims=True)
    costs, budget = costs - least, min(budget, int(costs.max(1).sum())) - int(least.sum())
    assert budget >= 0
    harms = harms - harms.min(1, keepdims=True)
    harms = harms / (harms.max() or 1)
    price, greedy = _priced(costs, harms, budget)
    found = _searched(costs, harms, budget, price), greedy
    return min(found, key=lambda each: (harms[rows, each].sum(), costs[rows, each].sum())).tolist()


def _priced(costs: Costs, harms: Harms, budget: int) -> tuple[float, Choice]:
    """The lowest price of a bit at which the rows, each choosing alone, stay within the budget."""
    rows = np.arange(len(costs))
    low, high = -1000.0, 1.0  # exponents. At 2, a bit costs more than any harm
    for _ in range(64):
        middle = (low + high) / 2
        fits = costs[rows, (harms + 2**middle * costs).argmin(1)].sum() <= budget
        low, high = (low, middle) if fits else (middle, high)
    return 2**high, (harms + 2**high * costs).argmin(1)


def _searched(costs: Costs, harms: Harms, budget: int, price: float) -> Choice:
    """Extends, row by row, each partial choice that no other beats in both cost and harm.

    If there are too many, it keeps those that are best at `price`.
    """
    most, width = max(_MOST_STATES // len(costs), 64), costs.shape[1]
    cost, harm, steps = np.zeros(1, np.int64), np.zeros(1), []
    for row_costs, row_harms in zip(costs, harms, strict=True):
        cost, harm = (cost[:, None] + row_costs).ravel(), (harm[:, None] + row_harms).ravel()
        kept = np.lexsort((harm, cost))
        kept = kept[cost[kept] <= budget]
        kept = kept[np.r_[True, harm[kept[1:]] < np.minimum.accumulate(harm[kept])[:-1]]]
        if len(kept) > most:
            kept = kept[np.argpartition(harm[kept] + price * cost[kept], most)[:most]]
        cost, harm = cost[kept], harm[kept]
        steps.append(kept)
    state, choice = int(harm.argmin()), []
    for kept in reversed(steps):
        state, column = divmod(int(kept[state]), width)
        choice.append(column)
    return np.array(choice[::-1])
