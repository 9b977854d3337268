"""What each kind of worker has imported before it starts. Each also names the kinds that will be wanted after it."""

_GRAPH = ("enginesmith.stages.lowering", "enginesmith.compiler.precision.job", "onnxscript.optimizer")

RUNTIME = (("enginesmith.measure.verify", "enginesmith.stages.engines"),)
GRAPH = ((*_GRAPH, "enginesmith.stages.graphs"), *RUNTIME)
TORCH = (
    ("enginesmith.frontend.export.job", "enginesmith.stages.model", "enginesmith.frontend.export.routes:warm_exporter"),
    *GRAPH,
)
