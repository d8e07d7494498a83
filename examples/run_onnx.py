"""Classifies images with a file from `dist-msml export`, with onnxruntime and Pillow alone.

python run_onnx.py birds.onnx IMAGE...
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
facts = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
classes, how = facts["classes"], facts["preprocessing"]
size, interpolation = how["size"], Image.Resampling[how["interpolation"].upper()]

for path in sys.argv[2:]:
    image = ImageOps.exif_transpose(Image.open(path)).convert(how["mode"])
    pixels = np.asarray(ImageOps.fit(image, (size, size), interpolation)).reshape(1, size, size, -1)
    (probabilities,), (known,) = session.run(["probabilities", "known"], {"pixels": pixels})
    by_class = dict(zip(map(str, classes), probabilities.tolist(), strict=True))
    print(json.dumps({"path": path, "known": bool(known), "probabilities": by_class}))
