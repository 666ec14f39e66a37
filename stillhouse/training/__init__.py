"""Training of teachers and students, and soft-label generation.

The entry points are `teachers.train_teacher`, `soft_labels.generate_soft_labels` and
`students.train_student`. All models train in one loop, `trainer.train_models`.

Terms:
    view: One augmented version of every image. View 0 is the unaugmented images.
    member: One of the K same-shaped networks that a `StackedModel` trains on shared batches.
    control: A student's baseline, which trains on hard labels only.

Shapes use K for members, B for the batch size, N for images, V for views and H×W×C for pixels.

This package also runs on a GPU host that has only Python 3.12, torch, numpy, scipy, safetensors,
Pillow and timm.
"""
