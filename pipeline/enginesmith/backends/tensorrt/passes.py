"""The speed passes that TensorRT's graphs go without, and those that only they get.

They were chosen by the layers that TensorRT-RTX reports: see docs/tensorrt-graphs.md.
"""

WITHOUT: tuple[str, ...] = ("selections",)  # less arithmetic, but in more kernels
WITH: tuple[str, ...] = ("scaled queries", "split projections", "joint projections", "late zeros", "mish")
