"""ResNet-18 from the Hugging Face hub, as an ONNX graph. Its few kinds of layer need no PyTorch to export."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

WEIGHTS = "timm/resnet18.a1_in1k"
NAMES = "microsoft/resnet-50"  # whose config has ImageNet's labels


def labels():
    named = json.loads(Path(hf_hub_download(NAMES, "config.json")).read_bytes())["id2label"]
    return [named[str(number)].partition(",")[0] for number in range(len(named))]


def export():
    weights, nodes = load_file(hf_hub_download(WEIGHTS, "model.safetensors")), []

    def layer(kind, *inputs, name=None, **attributes):
        nodes.append(helper.make_node(kind, inputs, [name or f"{kind}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolve(x, conv, norm, stride=1):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = layer("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return layer("BatchNormalization", x, *parts)

    x = layer("Relu", convolve("pixels", "conv1", "bn1", 2))
    x = layer("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = layer("Relu", convolve(x, f"{block}.conv1", f"{block}.bn1", 1 + halves))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2")
        x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = layer("Relu", layer("Add", x, y))
    layer(
        "Gemm",
        layer("Flatten", layer("GlobalAveragePool", x)),
        "fc.weight",
        "fc.bias",
        name="scores",
        transB=1,
    )
    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(value, name) for name, value in sorted(weights.items()) if name in used],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString()
