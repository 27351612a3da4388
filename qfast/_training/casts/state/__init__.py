"""The state of `Static`, `Delayed` and `Learned` scales, for a simulation or a `Quantizer`.

calibration.py   runs batches, and sets the scales from what they showed
binding.py       gives a cast the state of one operand, in eager and in compiled code
stored.py        the state as a dict of tensors
store.py         all of a simulation's state: its steps, and agreement among ranks
slots.py         one operand's state, for each kind of scale
summary.py       what calibration keeps of an operand's values
"""
