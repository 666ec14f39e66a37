"""Classify one image with an exported model, using only ONNX Runtime, numpy and Pillow.

Usage: python classify.py MODEL.onnx IMAGE
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must precede the import of onnxruntime

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model_path, image_path = sys.argv[1:3]
session = onnxruntime.InferenceSession(model_path)
metadata = session.get_modelmeta().custom_metadata_map
_, height, width, channels = session.get_inputs()[0].shape

# As in training, resize first to the dataset's stored size and then to the model's input size.
image = Image.open(image_path)
stored_height, stored_width = height, width
if "stored" in metadata:
    stored_height, stored_width = json.loads(metadata["stored"])
    draft_side = max(128, stored_height, stored_width)
    image.draft(None, (draft_side, draft_side))  # decodes a large JPEG file at a reduced scale
image = ImageOps.exif_transpose(image).convert("L" if channels == 1 else "RGB")
if metadata["fit"] == "crop":
    image = ImageOps.fit(image, (stored_width, stored_height), Image.Resampling.BILINEAR)
else:
    image = image.resize((stored_width, stored_height), Image.Resampling.BILINEAR)
image = image.resize((width, height), Image.Resampling.BILINEAR)

pixels = np.asarray(image).reshape(1, height, width, channels)  # uint8; the model normalizes it
logits = session.run(None, {"images": pixels})[0]
print(json.loads(metadata["classes"])[logits.argmax()])
