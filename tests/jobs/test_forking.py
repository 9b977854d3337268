"""What a forked worker does with the objects that it inherits."""

import gc
import os

from enginesmith.jobs import workers


def test_a_worker_never_finalises_its_parents_garbage():
    finalised_in = []

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            finalised_in.append(os.getpid())

    def collect():
        gc.collect()
        return finalised_in

    cycle = Cycle()
    gc.collect()  # which makes it old, so that only a full collection finds it
    del cycle
    assert workers.forked(collect) == [os.getpid()]
