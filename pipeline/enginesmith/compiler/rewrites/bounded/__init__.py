"""Tensors whose length depends on the data, for backends that have no operator to make one.

Such a tensor is written as a slice of a longer one: its rows, then padding, cut off at a count (`padded.py`). The
operators that make one are rewritten in that way (`sources.py`). Each reader then does its work on the long tensor and
cuts its own result (`carrying.py`), so the graph means the same after every step. In the end no cut is needed, but at
an output or before a reader that has no rule (`lengths.py`).
"""
