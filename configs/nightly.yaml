# `make nightly`. Engines that pass are linked from ../nightly/latest/CONFIG/TARGET.
configs: [resnet50.yaml]
store: ${ENGINE_STORE:-../nightly}
gates: {max_slowdown: 0.10}
