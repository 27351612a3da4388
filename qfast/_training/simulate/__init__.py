"""`simulate`: rounds the operands and results of a model's operators.

simulation.py and weights.py hold the public functions. uses.py finds how a model uses each weight,
and packing.py packs it in its parameter's shape. A call goes down through these folders:

    modules/     wraps each module's forward, and intercepts its operators with a function mode
    operators/   describes each operator that it knows as products
    frames/      the state of a call: its policy, its listener, and which tensors are weights
    products/    rounds the operands of a product's three passes, and multiplies them
    policies/    which policy each module has, and the coverage records of what ran
    operands/    a product's dimensions, and the layout of its operands for rounding
"""
