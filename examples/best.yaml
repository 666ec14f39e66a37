# The most accurate students: an ensemble teacher, and about five times as many epochs.
teacher:
  seeds: [0, 1, 2] # an ensemble with one member for each seed
  epochs: 20
  learning_rate: 0.05
soft_labels:
  views: 48
students:
  tiny-cnn: {epochs: 60, learning_rate: 0.06, weight_decay: 0.01}
  wide-mlp: {epochs: 48, learning_rate: 0.02, control_learning_rate: 0.01}
  tiny-mlp: {epochs: 768, batch_size: 2048, learning_rate: 0.06, weight_decay: 0.02}
