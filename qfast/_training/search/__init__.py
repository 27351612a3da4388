"""`search` and `bits_per_weight`: which format each layer gets, and what that costs.

choice.py       `search`: groups the layers, chooses, and prints the result
sensitivity.py  measures what one candidate does to the loss, in every layer at once
knapsack.py     finds the least total sensitivity within a budget
bits.py         `bits_per_weight`: counts the bits of elements, scales and zero points
trial.py        simulates policies for a while, and leaves the model as it was
"""
