"""`gptq`: rounds weights so that each column makes up for the errors of those before it.

run.py          the public function, and the write that either happens whole or not at all
stages.py       runs the model one block at a time
statistics.py   sums x x^T over the inputs of each of a weight's matrices
solver.py       the factor of those sums, and the loop over columns
columns.py      fixes a block's scale, and rounds one column with it
matrices.py     a use of a weight as a stack of matrices
"""
