# Small grayscale images: the unchanged defaults, which need no pretrained weights.
{}
