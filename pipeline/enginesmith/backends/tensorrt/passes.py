"""The speed passes that TensorRT's graphs go without, and those that only they get."""

WITHOUT: tuple[str, ...] = ()
WITH: tuple[str, ...] = ()
