import numpy as np
import pytest

from machinear.runtime.network import Network
from machinear.tasks.networks.settings import Dataset
from machinear.tasks.papers.robot import TABLES
from machinear.tasks.segmentation.shared_convolution import SharedConvolution, parse_convolution_weights

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("table", TABLES)
def test_shared_convolution_matches_onnxruntime_regardless_of_cache(table):
    from machinear.tasks.networks.architecture import build_network
    from machinear.tasks.networks.export import export_onnx

    strip = np.random.default_rng(0).integers(256, size=(1, 513, 40), dtype=np.uint8)
    images = np.array([strip[..., start : start + 25] for start in (0, 5, 10, 15)])
    torch.manual_seed(0)
    network = build_network(Dataset(TABLES[table], images, np.eye(4), np.zeros(4, bool), 0, 1))
    torch.nn.init.normal_(network[-1].weight)
    graph = export_onnx(network, images.shape[1:])
    weights = parse_convolution_weights(graph)

    cached = np.array(list(map(SharedConvolution(weights), images)))

    expected = Network(graph)(images)
    assert cached == pytest.approx(expected, abs=1e-4 * float(np.abs(expected).max()))
    assert np.array_equal(cached, [SharedConvolution(weights)(image) for image in images])
