"""The parts of TensorBoard's protocol buffers that we use, declared at run time.

A private pool keeps them from clashing with TensorFlow's or TensorBoard's own, and works with any
protobuf release, as generated code would not.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "type name number", where a type ending in [] repeats.
_SCHEMA = {
    "Event": "double wall_time 1, int64 step 2, string file_version 3, bytes graph_def 4,"
    "Summary summary 5, SessionLog session_log 7, Source source_metadata 10",
    "SessionLog": "int32 status 1",
    "Source": "string writer 1",
    "Summary": "Value[] value 1",
    # A tag is read as bytes, since another writer's may not be UTF-8.
    "Value": "bytes tag 1, float simple_value 2, Image image 4, Histogram histo 5, Tensor tensor 8,"
    "Metadata metadata 9, Audio audio 6",
    "Audio": "float sample_rate 1, int64 num_channels 2, int64 length_frames 3,"
    "bytes encoded_audio_string 4, string content_type 5",
    "Metadata": "Plugin plugin_data 1, int32 data_class 4",
    "Plugin": "string plugin_name 1, bytes content 2",
    "Image": "int32 height 1, int32 width 2, int32 colorspace 3, bytes encoded_image_string 4",
    "Histogram": "double min 1, double max 2, double[] bucket_limit 6, double[] bucket 7",
    "Tensor": "int32 dtype 1, Shape tensor_shape 2, bytes tensor_content 4, float[] float_val 5,"
    "double[] double_val 6, int32[] int_val 7, bytes[] string_val 8, int64[] int64_val 10,"
    "int32[] half_val 13",
    "Shape": "Dimension[] dim 2",
    "Dimension": "int64 size 1",
    "Graph": "Node[] node 1",
    "Node": "string name 1, string op 2, string[] input 3, Attribute[] attr 5",
    "Attribute": "string key 1, AttributeValue value 2",
    "AttributeValue": "ShapeList list 1, bytes s 2, int64 i 3",
    "ShapeList": "Shape[] shape 7",
    "Layout": "Category[] category 2",
    "Category": "string title 1, Chart[] chart 2",
    "Chart": "string title 1, Lines multiline 2, Margins margin 3",
    "Lines": "string[] tag 1",
    "Margins": "Margin[] series 1",
    "Margin": "string value 1, string lower 2, string upper 3",
    "HParamsData": "SessionStart session_start_info 3",
    "SessionStart": "HParam[] hparams 1, double start_time_secs 5",
    "HParam": "string key 1, HParamValue value 2",
    "HParamValue": "double number_value 2, string string_value 3, bool bool_value 4",
    # An event again. Protobuf merges the repeats of a field that is declared single, so these
    # turn a summary's many values into three lists, with no Python code per value.
    "Columns": "SummaryColumns summary 5",
    "SummaryColumns": "ValueColumns value 1",
    "ValueColumns": "bytes[] tag 1, TensorColumns tensor 8",
    "TensorColumns": "int32[] dtype 1, bytes[] tensor_content 4",
}

FLOAT32, FLOAT64, STRING = 1, 2, 7
TENSOR_CLASS = 2
SESSION_START = 1


def _declare() -> descriptor_pool.DescriptorPool:
    field_type: Any = descriptor_pb2.FieldDescriptorProto
    # proto2, where a field set to zero is still written: a scalar of 0 must be.
    file = descriptor_pb2.FileDescriptorProto(name="layerboard.proto", package="layerboard")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for kind, name, number in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            repeats, kind = kind.endswith("[]"), kind.removesuffix("[]")
            field.label = field_type.LABEL_REPEATED if repeats else field_type.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".layerboard.{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _declare()
# All are kept: protobuf 4 crashes on a nested message whose class has been collected.
_CLASSES: dict[str, Any] = {
    name: message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"layerboard.{name}"))
    for name in _SCHEMA
}
Event = _CLASSES["Event"]
Summary = _CLASSES["Summary"]
Value = _CLASSES["Value"]
Columns = _CLASSES["Columns"]
Graph = _CLASSES["Graph"]
HParamsData = _CLASSES["HParamsData"]
Layout = _CLASSES["Layout"]


def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a string or message in field `number`."""
    header = bytearray([number << 3 | 2])
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)
