# Section 3 of Hinton, Vinyals and Dean (2015), with their architectures and the Muon optimizer.
teacher:
  architecture: mlp
  widths: [1200, 1200]
  strides: []
  dropout: 0.3
  epochs: 30
  batch_size: 1024
  learning_rate: 0.03
  weight_decay: 0.03
  label_smoothing: 0.0
  augment: {rotate: 0, scale: 0, shift: 0.0714, elastic: 0} # shifts of up to two pixels
soft_labels:
  views: 0 # no augmentation of the transfer set
students:
  tiny-mlp: null
  tiny-cnn: null
  wide-mlp:
    epochs: 24
    learning_rate: 0.03
    temperature: 20.0
    feature_weight: 0.0
    control_learning_rate: null
    label_smoothing: 0.0 # their baseline has no regularisation
    weight_decay: 0.0
  no-threes:
    architecture: mlp
    widths: [800, 800]
    epochs: 24
    batch_size: 1024
    learning_rate: 0.03
    weight_decay: 0.0
    temperature: 20.0
    omit_classes: [3]
sweep: null
