# DETR with its trained weights, from photographs to boxes.
#   CALIBRATION_DIR=/data/photos EVALUATION_DIR=/data/val2017 \
#     EVALUATION_LABELS=/data/instances_val2017.json make deploy CONFIG=detr.yaml
name: detr
model:
  source: hf:facebook/detr-resnet-50
wrap:
  before: image
  after:
    # DETR needs no suppression. All 100 boxes are kept, as for its published mAP; 0.5 keeps the confident ones.
    detections: {decode: detr, min_score: 0, iou: 1, limit: 100}
dims:
  batch: {min: 1, opt: 1, max: 2}
  height: {min: 192, opt: 480, max: 1080}
  width: {min: 192, opt: 640, max: 1920}
data:
  preprocess: {resize: 800, max_size: 1333, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}   # DETR's own
  calibration:
    images: ${CALIBRATION_DIR:-calibration}
    limit: 40
  evaluation:
    images: ${EVALUATION_DIR:-val}
    labels: ${EVALUATION_LABELS:-instances.json}   # COCO JSON, or a folder of YOLO text files
    limit: 128
accuracy: {metric: map, max_drop: 0.01}
# Where the trained weights or the photographs can't be had, go on without them, and mark the engines as unfit to ship.
stand_ins: true
benchmark: {iterations: 3, concurrency: false}
targets:
  - {backend: openvino, precision: fp32}
  # DETR's queries trade places at the least disturbance, so only the backbone's three later stages are quantised.
  - backend: openvino
    precision: int8
    keep_fp32: [model.backbone.model.conv1, model.backbone.model.layer1, model.encoder, model.decoder,
                class_labels_classifier, bbox_predictor]
  - {backend: tensorrt-rtx, precision: fp32, optional: true}
