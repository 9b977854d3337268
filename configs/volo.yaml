# VOLO-D1. Its outlook attention folds, which exports as Col2Im, an operator that TensorRT lacks.
#   CALIBRATION_DIR=/data/photos make deploy CONFIG=volo.yaml
name: volo_d1
model:
  source: timm:volo_d1_224
dims:
  batch: {min: 1, opt: 1, max: 8}
data:
  calibration:
    images: ${CALIBRATION_DIR:-calibration}   # a few hundred photographs like those that the model will see
# Where the trained weights or the photographs can't be had, go on without them, and mark the engines as unfit to ship.
stand_ins: true
benchmark: {seconds: 2, iterations: 5}
targets:
  - {backend: openvino, precision: fp32}
  - {backend: openvino, precision: int8}
  - {backend: onnxruntime, precision: fp32}
  - {backend: tensorrt, precision: fp16, optional: true}
  - {backend: tensorrt, precision: int8, optional: true}
  - {backend: tensorrt-rtx, precision: fp16, optional: true}
  - {backend: tensorrt-rtx, precision: int8, optional: true}
  - {backend: onnxruntime, precision: fp16, device: cuda, optional: true}
