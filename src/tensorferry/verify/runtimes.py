"""The runtimes that run originals, and the words for each."""

import re
from typing import Any, NamedTuple

from tensorferry.formats.frameworks import Framework

_CALL_SCOPE = re.compile(r"(?<![^/])(Stateful)?PartitionedCall(_\d+)?/")


class Runtime(NamedTuple):
    framework: Framework
    name: str
    package: str  # the module; a recording has its version under this key
    requirement: str
    unit: str  # what the original is made of
    random_ops: tuple[str, ...]  # how the names of ops that draw random numbers start

    def authors_name(self, node: str) -> str:
        """Without the calls that TensorFlow put in."""
        return _CALL_SCOPE.sub("", node) if self.framework == "TensorFlow" else node


_DRAWS = ("Random", "Multinomial", "TruncatedNormal", "ParameterizedTruncatedNormal", "SampleDistorted", "Bernoulli")

TENSORFLOW = Runtime("TensorFlow", "TensorFlow", "tensorflow", "tensorflow-cpu", "op", _DRAWS)
KERAS = Runtime("Keras", "tf_keras", "tf_keras", "tf_keras", "layer", ("tf.random.",))
ONNX = Runtime("ONNX", "ONNX Runtime", "onnxruntime", "onnxruntime", "node", _DRAWS)
RUNTIMES = (TENSORFLOW, KERAS, ONNX)


def runtime_of(manifest: dict[str, Any]) -> Runtime:
    kind = manifest["source"]["kind"]
    return next((runtime for runtime in RUNTIMES if kind.startswith(runtime.framework)), TENSORFLOW)
