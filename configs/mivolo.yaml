# MiVOLO-D1 from github.com/WildChlamydia/MiVOLO, unedited: a face and a body crop in, gender and age out.
# It constructs only on an old timm:  pip install --no-deps --target /src/timm-0.8 timm==0.8.13.dev0
#   MIVOLO_DIR=/src/MiVOLO MIVOLO_TIMM_DIR=/src/timm-0.8 make deploy CONFIG=mivolo.yaml
model:
  source: mivolo.model.mivolo_model:mivolo_d1_224
  python_path: ["${MIVOLO_TIMM_DIR}", "${MIVOLO_DIR}"]
  args: {in_chans: 6, num_classes: 3}
  checkpoint: ${MIVOLO_CHECKPOINT:-mivolo_imdb.pth.tar}
  checkpoint_ignore: ["fds.*"]
inputs:
  x: {shape: [batch, 6, 224, 224], range: [-2.12, 2.65]}
dims:
  batch: {min: 1, opt: 1, max: 8}
data:
  calibration:
    npz: ${MIVOLO_CALIBRATION:-mivolo_calibration.npz}   # an array x of normalised face and body crops
stand_ins: true   # without the checkpoint or the samples, go on, and mark the engines as unfit to ship
targets:
  - {backend: openvino, precision: fp32}
  - {backend: openvino, precision: int8}
  - {backend: onnxruntime, precision: fp32}
  - {backend: tensorrt-rtx, precision: fp32, optional: true}
  - {backend: tensorrt-rtx, precision: fp16, optional: true}
  - {backend: tensorrt-rtx, precision: int8, optional: true}
