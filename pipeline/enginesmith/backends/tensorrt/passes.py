"""The speed passes that TensorRT's graphs go without, and those that only they get.

They were chosen by the layers that TensorRT-RTX reports: see docs/tensorrt-graphs.md.
"""

WITHOUT: tuple[str, ...] = ("selections", "sibling layers")  # each gave more kernels, so only `tune` tries them
WITH: tuple[str, ...] = ("scaled queries", "split projections", "joint projections", "late zeros", "mish")
WITH += ("sibling layers",)
