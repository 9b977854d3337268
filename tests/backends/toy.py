"""A whole backend in one file. Its engine is the ONNX graph, zipped, and ONNX's reference evaluator runs it."""

import gzip

from enginesmith.backends import Backend, Built, Capability, Form, Runner, Section


class Options(Section):
    gain: float = 1
    """Multiplies every output, to plant a fault."""


BACKEND = Backend(name="toy", wheels=("toy",), driver=__name__, forms={("cpu", "fp32"): Form()}, options=Options)


def probe(setup):
    return Capability(version=BACKEND.version(), build=True, run=True)


def build(graph, folder, setup, signature):
    (folder / "model.gz").write_bytes(gzip.compress(graph.read_bytes(), mtime=0))
    return Built(file="model.gz")


def open_artifact(artifact, setup, throughput=False):
    return Evaluator(gzip.decompress(artifact.read_bytes()), setup.options.gain)


class Evaluator(Runner):
    def __init__(self, graph, gain):
        from onnx.reference import ReferenceEvaluator

        self.session, self.gain = ReferenceEvaluator(graph), gain

    def __call__(self, inputs):
        results = self.session.run(None, inputs)
        return {name: result * self.gain for name, result in zip(self.session.output_names, results)}
