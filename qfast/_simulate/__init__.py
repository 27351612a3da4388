"""`simulate`: rounds the operands and results of a model's operators.

scope.py makes each module's forward run under a torch function mode. The mode hands each operator
that it knows to operators.py, which describes it as products for product.py to round.
"""
