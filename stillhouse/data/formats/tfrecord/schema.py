"""The `tf.train.Example` protobuf message, and the keys of the features that Stillhouse adds."""

from functools import cache
from typing import Any

# Other readers ignore these features.
SPLIT_KEY = "stillhouse/split"
SOFT_LABELS_KEY = "stillhouse/soft_labels"
MANIFEST_KEY = "stillhouse/manifest"

# Equivalent to TensorFlow's example.proto and feature.proto: only field numbers and types are
# serialized, so the message names may differ.
_SCHEMA = """
name: "stillhouse_example.proto" package: "stillhouse" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "Bytes" }
  field { name: "float_list" number: 2 type_name: "Floats" }
  field { name: "int64_list" number: 3 type_name: "Ints" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: 3 type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry"
    options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


@cache
def get_example_class() -> Any:
    """Return the message class, importing protobuf on first use."""
    from google.protobuf import descriptor_pb2, message_factory, text_format

    file_descriptor = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([file_descriptor])["stillhouse.Example"]
