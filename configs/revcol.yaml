# RevCol-T from github.com/megvii-research/RevCol, unedited, with its reversible columns on.
#   REVCOL_DIR=/src/RevCol REVCOL_CHECKPOINT=/weights/revcol_tiny_1k.pth make deploy CONFIG=revcol.yaml
model:
  source: models.revcol:revcol_tiny
  python_path: ["${REVCOL_DIR}"]
  args: {save_memory: true, inter_supv: true}
  checkpoint: ${REVCOL_CHECKPOINT:-revcol_tiny_1k.pth}
inputs:
  x: {shape: [batch, 3, 224, 224], range: [-2.12, 2.65]}
outputs: {output_3: logits}   # the last column's; the other heads and the decoders only serve training
dims:
  batch: {min: 1, opt: 1, max: 8}
data:
  calibration:
    images: ${CALIBRATION_DIR:-calibration}
  preprocess: {resize: 256, crop: 224, interpolation: bicubic, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
stand_ins: true   # without the checkpoint or the samples, go on, and mark the engines as unfit to ship
targets:
  - {backend: openvino, precision: fp32}
  - {backend: openvino, precision: int8}
  - {backend: onnxruntime, precision: fp32}
  - {backend: tensorrt-rtx, precision: fp32, optional: true}
  - {backend: tensorrt-rtx, precision: fp16, optional: true}
  - {backend: tensorrt-rtx, precision: int8, optional: true}
