"""The kernels in plain torch operations, for any device and for installs with no compiled code.

Values are IEEE bit patterns in int32 or int64 tensors, as in csrc/core, and all arithmetic is on
integers. So no device needs float64, and none can flush a subnormal or misround a quotient.
Nothing here reads a value back or branches on one.
"""
