# `stillhouse manual parameters` explains every key.

data:
  name: mnist
  source: sources/mnist.yaml # a file, directory, archive, URL or descriptor (.yaml)
  unlabelled: sources/none.yaml # a second source, of images that only the teacher labels
  size: auto # stored image size: auto, a side in pixels, or [height, width]
  channels: null # 1 (grayscale), 3 (RGB) or null (as in the source)
  fit: crop # how to reach that size: crop (centre crop) or resize (stretch the whole image)
  validation: 0.08 # fraction of the training images held out, if the source has no validation split
  seed: 0

convert: # dataset exports, one stage for each format; {} disables them
  npz: {to: data/mnist.npz}
  pickle: {to: data/export/pickle}
  tfrecord: {to: data/export/tfrecord}
  idx: {to: data/export/idx}
  imagefolder: {to: data/export/imagefolder, limit: 2000} # limited, as DVC is slow on many files

teacher:
  architecture: cnn # cnn, mlp, timm:NAME, or module:function in custom/teacher/
  widths: [32, 64, 64, 64, 128]
  strides: [2, 2, 1, 1, 2]
  epochs: 8
  batch_size: 256
  learning_rate: 0.06
  weight_decay: 0.1
  label_smoothing: 0.02 # a large value removes class similarities from the soft labels
  augment: {rotate: 12, scale: 0.12, shift: 0.05, elastic: 0.1}

soft_labels:
  views: 24 # augmented versions of each image that the teacher labels, besides the original
  augment: {rotate: 12, scale: 0.12, shift: 0.05, elastic: 0.1}
  features: 32 # PCA components of the teacher's last hidden layer, for feature distillation
  seed: 0
  temperatures: [3.0] # each T exports data/NAME_soft_T.npz; students do not use them

students: # started in this order; each has a control, trained on hard labels only
  tiny-cnn:
    architecture: cnn
    widths: [8, 8, 10, 12, 12, 8, 8]
    strides: [2, 1, 2, 1, 1, 2, 2]
    epochs: 12
    batch_size: 256
    learning_rate: 0.1
    weight_decay: 0.015
    temperature: 1.0
    feature_weight: 0.1
    seeds: [0] # list several to measure the variance between training runs
  wide-mlp:
    architecture: mlp
    widths: [800, 800]
    epochs: 10
    batch_size: 1024
    learning_rate: 0.03
    temperature: 3.0
    feature_weight: 15.0
    control_learning_rate: 0.015
    label_smoothing: 0.1 # for the control only, which has no temperature to tune
    seeds: [0]
  tiny-mlp:
    architecture: mlp
    widths: [30, 30]
    epochs: 160
    batch_size: 1024
    learning_rate: 0.08
    temperature: 1.0
    hard_weight: 1.0
    seeds: [0]

report:
  confidence: 0.95 # level of the confidence interval for each student's gain over its control
  min_accuracy: null # quality gate: minimum validation accuracy; a run below it fails
  min_recall: null # quality gate: minimum validation recall; {defect: 0.99} shifts the decision to meet it
  max_bytes: null # size limit of the released file; int8 files then compete, as does the teacher
  max_multiply_adds: null # limit on multiply-accumulates (MACs) for one image; the teacher then competes

sweep: # grid search, run by `stillhouse sweep`; it is not a pipeline stage
  student: tiny-mlp # the student that supplies every setting not in `values`
  values:
    widths: [[16, 16], [30, 30], [64, 64]]
    temperature: [1, 2, 4]
    learning_rate: [0.04, 0.08]
    epochs: [48]
    seeds: [0, 1]
