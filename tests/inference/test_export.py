import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from photographs import load_mnist
from scipy.io import loadmat, savemat
from small_models import MNIST_STYLE, run_model_command
from torch import nn

from mnist_bp import InputError, Model, Network, Topology
from mnist_bp.config.recipes import create_settings
from mnist_bp.core.activations import HIDDEN_ACTIVATIONS, Tanh
from mnist_bp.data.transform import InputTransform
from mnist_bp.inference.export import export

IMAGES = load_mnist()[0][:50].reshape(50, 784).copy()
X = IMAGES / np.float32(255)
TOPOLOGIES = {
    "plain": Topology((784, 30, 20, 10)),
    "no biases": Topology((784, 10, 10, 10), hidden="tanh", output="softmax", biases=False),
    "one layer": Topology((784, 10)),
    "quadrants": create_settings({"recipe": "quadrants"}).topology,
    "late inputs": Topology((3, 8, 9, 7, 10), hidden="sigmoid", external=(0, 700, 0, 84)),
}


def create_model(topology):
    network = Network(topology, "glorot", seed=1)
    for bias in network.biases:
        bias.data = 0.1 * torch.randn(len(bias), generator=torch.Generator().manual_seed(len(bias)))
    return Model(network, (*"abcdefghi", "ten"), MNIST_STYLE)


def test_npz_holds_numbered_matrices(tmp_path, monkeypatch):
    model = create_model(TOPOLOGIES["plain"])
    assert run_model_command(monkeypatch, model, "export", tmp_path / "m.npz") == 0
    with np.load(tmp_path / "m.npz") as m:
        z = ((X @ m["w1"].T + m["b1"]).clip(0) @ m["w2"].T + m["b2"]).clip(0) @ m["w3"].T + m["b3"]
        assert tuple(m["classes"]) == model.classes
    np.testing.assert_allclose(z, model.logits(IMAGES), atol=1e-5)


@pytest.mark.parametrize(("name", "hidden"), [("plain", nn.ReLU), ("no biases", nn.Tanh)])
def test_pt_loads_into_a_sequential(tmp_path, name, hidden):
    topology = TOPOLOGIES[name]
    first, second, third = (nn.Linear(inputs, units, topology.biases) for units, inputs in topology.weight_shapes)
    plain, model = nn.Sequential(first, hidden(), second, hidden(), third), create_model(topology)
    plain.load_state_dict(torch.load(export(model, tmp_path / "m.pt"), weights_only=True))
    np.testing.assert_allclose(plain(torch.from_numpy(X)).detach(), model.logits(IMAGES), atol=1e-5)


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_onnx_runs_in_onnxruntime(tmp_path, name):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = create_model(TOPOLOGIES[name])
    file = export(model, tmp_path / "m.onnx")
    onnx.checker.check_model(file, full_check=True)
    session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
    logits, activations = session.run(["logits", "activations"], {"images": X})
    np.testing.assert_allclose(logits, model.logits(IMAGES), atol=1e-5)
    np.testing.assert_allclose(activations, model.network.activate(torch.from_numpy(logits)), atol=1e-6)
    assert tuple(json.loads(session.get_modelmeta().custom_metadata_map["classes"])) == model.classes


def test_mat_has_the_quadrant_exercises_layout(tmp_path):
    saved = loadmat(export(create_model(TOPOLOGIES["quadrants"]), tmp_path / "model.mat"))
    assert saved["layer_size"].T.tolist() == [[196, 196, 196, 196, 0, 0, 0, 0], [32, 32, 32, 32, 64, 64, 64, 10]]
    assert saved["w"].shape == (1, 7) and saved["w"][0, 3].shape == (64, 228) and "b" not in saved


#: The lab cuts the quadrants out itself; any other network takes its inputs through `pixels`.
INPUTS = {
    True: """q = @(r, c) reshape(images(r, c, :), 196, []);
             x = [q(1:14, 1:14); q(15:28, 1:14); q(15:28, 15:28); q(1:14, 15:28)];""",
    False: "x = reshape(images, 784, [])(pixels, :);",
}
FORWARD = """
a = zeros(layer_size(1, 2), columns(x));
for l = 1:numel(w)
  z = w{l} * [x(1:layer_size(l, 1), :); a];
  x(1:layer_size(l, 1), :) = [];
  if exist('b', 'var') z = z + b{l}; end
  a = struct('relu', max(z, 0), 'tanh', tanh(z), 'sigmoid', 1 ./ (1 + exp(-z))).(hidden);
end
[~, best] = max(z);
printf('%s ', classes{best});
save('-v7', 'z.mat', 'z');
"""


@pytest.mark.skipif(not shutil.which("octave"), reason="needs Octave")
@pytest.mark.parametrize("name", TOPOLOGIES)
def test_octave_gives_the_same_predictions(tmp_path, name):
    model = create_model(TOPOLOGIES[name])
    export(model, tmp_path / "model.mat")
    savemat(tmp_path / "images.mat", {"images": X.reshape(-1, 28, 28).transpose(1, 2, 0).astype(float)})
    script = "load model.mat; load images.mat;" + INPUTS[name == "quadrants"] + FORWARD
    octave = ["octave", "--no-gui", "--no-init-file", "--no-history", "--quiet", "--eval", script]
    done = subprocess.run(octave, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split() == model.classify(IMAGES).tolist()
    np.testing.assert_allclose(loadmat(tmp_path / "z.mat")["z"].T, model.logits(IMAGES), atol=1e-5)


def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setitem(HIDDEN_ACTIVATIONS, "novel", type("Novel", (Tanh,), {})())
    monkeypatch.setitem(sys.modules, "onnx", None)
    for topology, name, message in [
        (TOPOLOGIES["quadrants"], "m.pt", "external inputs"),
        (Topology((784, 5, 10), hidden="novel"), "m.onnx", "'novel'"),
        (TOPOLOGIES["plain"], "m.h5", ".npz, .mat, .onnx, .pt"),
        (TOPOLOGIES["plain"], "m.onnx", "pip install"),
    ]:
        with pytest.raises(InputError, match=message):
            export(create_model(topology), tmp_path / name)
    assert not list(tmp_path.iterdir())


STACKS = {
    "convolution": ("conv6x5", "pool2", "norm", "conv4x3s2p1", "layernorm", "avgpool2", 9, "norm", 10),
    "down to one position": ("pool3s2", "conv7x13", "norm", 8, "layernorm", 10),
    "global pooling": ("conv4x3", "globalavgpool", "norm", 9, "globalavgpool", 10),
    "residual": ("res1x3", "conv4x3s2", "res4x3", "pool2", "res4x1", "globalavgpool", 10),
    "dense with a norm": ("norm", 9, "norm", 10),
}


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("hidden", ["relu", "leaky-relu", "gelu", "silu"])
@pytest.mark.parametrize("floats", [False, True])
def test_stacks_export_to_torch_and_onnx(name, hidden, floats):
    network, rows = Network(Topology((784, *STACKS[name]), hidden, "linear"), seed=0), 2 * X - 1 if floats else X
    for tensor in network.state_dict().values():
        tensor += 0.05 * torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
    model = Model(network.eval(), tuple("0123456789"), InputTransform.fit_images(rows, 28, 28))
    expected, plain = model.logits(rows), model.to_torch()
    leaves = [module for module in plain.modules() if not isinstance(module, torch.nn.Sequential)]
    assert {type(module).__module__.rpartition(".")[0] for module in leaves} == {"torch.nn.modules"}
    plain.load_state_dict(torch.load(export(model, "m.pt"), weights_only=True))
    np.testing.assert_allclose(plain(torch.from_numpy(rows)).detach(), expected, rtol=1e-4, atol=1e-4)
    pytest.importorskip("onnx").checker.check_model(export(model, "m.onnx"), full_check=True)
    for logits in pytest.importorskip("onnxruntime").InferenceSession("m.onnx").run(None, {"images": rows}):
        np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("suffix, layer", [(".npz", "conv2x3"), (".mat", "norm"), (".pt", "gain"), (".onnx", "gain")])
def test_a_format_names_the_layer_that_it_cannot_hold(suffix, layer, gain):
    with pytest.raises(InputError, match=f"cannot hold the layer '{layer}"):
        export(create_model(Topology((784, layer, 10))), "m" + suffix)
