# FastestDet from github.com/dog-qiuqiu/FastestDet, unedited, with its COCO weights, from photographs to boxes.
#   FASTESTDET_DIR=/src/FastestDet CALIBRATION_DIR=/data/photos EVALUATION_DIR=/data/val2017 \
#     EVALUATION_LABELS=/data/instances_val2017.json make deploy CONFIG=fastestdet.yaml
model:
  source: module.detector:Detector
  python_path: ["${FASTESTDET_DIR}"]
  args: {category_num: 80, load_param: true}
  checkpoint: "${FASTESTDET_DIR}/weights/weight_AP05:0.253207_280-epoch.pth"
inputs:
  x: {shape: [batch, 3, 352, 352]}
wrap:
  before: image
  after:
    # The low threshold is for mAP. 0.65 keeps the confident boxes.
    detections: {decode: "fastestdet.py:decode", min_score: 0.001, iou: 0.45, limit: 100}
dims:
  batch: {min: 1, opt: 1, max: 4}
  height: {min: 64, opt: 480, max: 1080}
  width: {min: 64, opt: 640, max: 1920}
data:
  preprocess: {resize: [352, 352], antialias: false, channels: bgr}
  classes: ${FASTESTDET_DIR}/configs/coco.names
  calibration:
    images: ${CALIBRATION_DIR:-calibration}
  evaluation:
    images: ${EVALUATION_DIR:-val}
    labels: ${EVALUATION_LABELS:-instances.json}   # COCO JSON, or a folder of YOLO text files
accuracy: {metric: map, max_drop: 0.01}
stand_ins: true   # without the photographs, go on, and mark the INT8 engine as unfit to ship
targets:
  - {backend: openvino, precision: fp32}
  - {backend: openvino, precision: fp16}
  - {backend: openvino, precision: int8, keep_fp32: [SPP]}   # its most sensitive layers
  - {backend: onnxruntime, precision: fp32}
  - {backend: tensorrt-rtx, precision: fp16, optional: true, keep_fp32: [backbone.first_conv, backbone.stage3.6]}
