# Photographs: a pretrained teacher, and pretrained students trained by feature distillation.
data:
  size: 192 # the stored size; each model has its own input size
  fit: resize # stretch the whole image instead of cropping it
teacher:
  architecture: timm:vit_small_patch14_dinov2.lvd142m
  pin: vit_small_patch14_dinov2.lvd142m@4610ca143709d58a633b6397a74412c2c3842454:04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081
  size: 168
  frozen: all # freeze the backbone, and train only a head
  taps: [7, 9, 11] # the backbone's blocks whose features the head reads
  widths: [512]
  dropout: 0.3
  epochs: 8
  batch_size: 128
  learning_rate: 0.01
  label_smoothing: 0.05
  views: 8 # augmented versions of each image; reduced for a large dataset
  augment: {rotate: 0, scale: 0, shift: 0, crop: 0.6, flip: true}
soft_labels:
  views: 8 # the same views as teacher.views, so their features come from the feature cache
  augment: {rotate: 0, scale: 0, shift: 0, crop: 0.6, flip: true}
  features: 128 # PCA components of the teacher's last hidden layer, for feature distillation
  seed: 0
  temperatures: []
students: # each has a control, trained on hard labels only
  mobile:
    architecture: timm:mobilenetv3_small_100.lamb_in1k
    pin: mobilenetv3_small_100.lamb_in1k@76b303ec28c466e9df37f4745dfb7aef20ab87ae:46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697
    size: 192
    frozen: blocks.3 # freeze the layers up to and including this one
    epochs: 2
    batch_size: 64
    learning_rate: 0.01
    weight_decay: 0.0
    loss: dist
    temperature: 2.0
    feature_weight: 30.0
    augment: {rotate: 0, scale: 0, shift: 0, crop: 0.6, flip: true}
    control_learning_rate: 0.01
    label_smoothing: 0.1 # for the control only
    seeds: [0] # list several to measure the variance between training runs
  micro:
    architecture: timm:mobilenetv3_small_100.lamb_in1k
    pin: mobilenetv3_small_100.lamb_in1k@76b303ec28c466e9df37f4745dfb7aef20ab87ae:46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697
    size: 192
    frozen: blocks.1
    cut: blocks.2 # remove the layers after this one
    widths: [192]
    epochs: 3
    batch_size: 64
    learning_rate: 0.012
    weight_decay: 0.0
    temperature: 2.0
    feature_weight: 30.0
    augment: {rotate: 0, scale: 0, shift: 0, crop: 0.6, flip: true}
    control_learning_rate: 0.004
    label_smoothing: 0.1
    seeds: [0]
sweep: # grid search, run by `stillhouse sweep`; it is not a pipeline stage
  student: micro # the student that supplies every setting not in `values`
  values:
    learning_rate: [0.008, 0.016]
    feature_weight: [10, 30]
