"""Sun et al., 2019: (4,3) with its bias raised by 4 going forward, and (5,2) going backward."""

from images import Data
from training import Run, network, sgd, train

from qfast import Policy, simulate
from qfast.optim import QuantizedOptimizer

FORWARD, BACKWARD, FP16 = "float(4,3,bias=11,specials=fnuz)", "e5m2", "float(6,9)"


def run(data: Data, steps: int, seed: int) -> Run:
    model = network(data)
    narrow = Policy(input=FORWARD, weight=FORWARD, grad_output=BACKWARD)
    wide = Policy(input=FP16, weight=FP16, grad_output=FP16)
    simulate(model, {"*": narrow, "conv1": wide, "head": wide})
    optimizer = QuantizedOptimizer(sgd(model), FP16, FP16, FP16, loss_scale="dynamic")
    return train(model, optimizer, data, steps, seed)
