# Semi-supervised: 1,000 labels, including validation. The other training images are unlabelled.
data:
  labels: 1000
teacher:
  seeds: [0, 1, 2] # an ensemble with one member for each seed
  widths: [16, 16, 32, 32, 64, 64]
  strides: [2, 1, 2, 1, 2, 1]
  epochs: 24
  batch_size: 512
  learning_rate: 0.06
  augment: {rotate: 15, scale: 0.15, shift: 0.08, elastic: 0.15}
soft_labels:
  views: 16
students:
  tiny-cnn: {epochs: 8}
  wide-mlp: {epochs: 8, temperature: 2.0, control_learning_rate: 0.03}
  tiny-mlp: {epochs: 64, batch_size: 512, learning_rate: 0.05, hard_weight: 0.1}
