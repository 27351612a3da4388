"""`simulate`: rounds the operands and results of a model's operators.

scope.py makes each module's forward run under the torch function mode of interceptor.py. The mode
follows which tensors are weights, with origins.py, and hands each operator that it knows to
operators.py. That describes the operator as products, which site.py records and product.py rounds.
"""
