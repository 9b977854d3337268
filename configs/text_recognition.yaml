# TPS-ResNet-BiLSTM-Attn from github.com/clovaai/deep-text-recognition-benchmark, unedited.
#   TEXT_RECOGNITION_DIR=/src/deep-text-recognition-benchmark make deploy CONFIG=text_recognition.yaml
model:
  source: model:Model
  python_path: ["${TEXT_RECOGNITION_DIR}"]
  args:   # Model takes parsed command-line options, and gets these as an argparse.Namespace
    Transformation: TPS
    FeatureExtraction: ResNet
    SequenceModeling: BiLSTM
    Prediction: Attn
    num_fiducial: 20
    imgH: 32
    imgW: 100
    input_channel: 1
    output_channel: 512
    hidden_size: 256
    num_class: 38
    batch_max_length: 25
  call_args: {text: null, is_train: false}   # greedy decoding, which reads no text
  checkpoint: ${TEXT_RECOGNITION_CHECKPOINT:-TPS-ResNet-BiLSTM-Attn.pth}
inputs:
  input: {shape: [batch, 1, 32, 100], range: [-1, 1]}
dims:
  batch: {min: 1, opt: 1, max: 8}
data:
  calibration:
    images: ${CALIBRATION_DIR:-calibration}   # cropped words
  preprocess: {resize: [32, 100], interpolation: bicubic, channels: grey, mean: 0.5, std: 0.5}
stand_ins: true   # without the checkpoint or the samples, go on, and mark the engines as unfit to ship
targets:
  - {backend: openvino, precision: fp32}
  - {backend: openvino, precision: int8}
  - {backend: onnxruntime, precision: fp32}
  - {backend: tensorrt-rtx, precision: fp32, optional: true}
  - {backend: tensorrt-rtx, precision: fp16, optional: true}
  - {backend: tensorrt-rtx, precision: int8, optional: true}
