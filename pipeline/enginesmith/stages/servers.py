"""What each kind of worker has imported before it starts. Each also names the kinds that will be wanted after it."""

_QUIET = "OPENBLAS_THREAD_TIMEOUT=4"  # or NumPy's idle threads spin on other jobs' cores
_HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"  # not where benchmarks run, which it would flatter
_TORCH = ("enginesmith.frontend.export.job", "enginesmith.stages.model", "torch.export._trace")
_NO_GPUS = "enginesmith.frontend.sources.on_cpu:hide_gpus"
_GRAPH = ("enginesmith.stages.lowering", "enginesmith.compiler.precision.job", "onnxscript.optimizer")

RUNTIME = ((_QUIET, "enginesmith.measure.verify", "enginesmith.stages.engines"),)
GRAPH = ((_QUIET, _HUGE_PAGES, *_GRAPH, "enginesmith.stages.graphs", "enginesmith.stages.reduction"), *RUNTIME)
TORCH = ((_QUIET, _NO_GPUS, *_TORCH, "enginesmith.frontend.export.routes:warm_exporter"), *GRAPH)
TORCH_ON_GPU = ((_QUIET, "enginesmith.frontend.baseline"),)
