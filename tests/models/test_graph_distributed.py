"""DDP and FSDP2 over real gloo processes on loopback, compiled, against one eager process."""

import os
from concurrent.futures import ThreadPoolExecutor

import graph_distributed_run as run
import torch
from graph_models import DEPTH
from support import ROOT, python


def test_ddp_and_fsdp_train_as_one_eager_process(tmp_path):
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    with ThreadPoolExecutor(run.RANKS) as threads:
        list(threads.map(lambda rank: python(run.__file__, tmp_path, rank, **environment), range(run.RANKS)))

    expected = run.train(run.seeded_model())["parameters"]
    for rank in range(run.RANKS):
        results = torch.load(tmp_path / f"{rank}.pt")
        assert len(results) == 4
        for name, result in results.items():
            torch.testing.assert_close(result["parameters"], expected)
            assert result["norms"] == 2 * (2 * DEPTH), name
