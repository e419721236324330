"""The ONNX front end."""

from tensorferry.errors import missing_extra

try:
    import onnx  # noqa: F401
except ImportError as error:
    raise missing_extra("Reading an ONNX model", "onnx", "onnx") from error
