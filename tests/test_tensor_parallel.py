"""Both methods on a model that is split over two processes. Run as a module, this file is one of the two."""

import json
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers as hf

import adaroll

from .tiny import DEVICE, SEARCH, HashScorer, batch, build, random_prompts


def results(model):
    inputs, found = batch(random_prompts(6, 3)), []
    searches = {**SEARCH, "roll_out_scorer": HashScorer(max_score=0.0)}
    for options in {"ada": 0.01, "max_new_tokens": 8}, searches, {**searches, "cache_implementation": "static"}:
        torch.manual_seed(0)
        found.append(model.generate(**inputs, **options).tolist())
    return found


@pytest.mark.skipif(DEVICE != "cpu", reason="runs over gloo")
def test_two_processes_give_the_result_of_one(tmp_path):
    build("llama").save_pretrained(tmp_path)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    subprocess.run(
        [sys.executable, *launch, "-m", __name__, tmp_path], cwd=Path(__file__).parent.parent, check=True, timeout=300
    )
    expected = results(hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [expected] * 2


if __name__ == "__main__":
    warnings.simplefilter("error", FutureWarning)
    adaroll.patch()
    torch.distributed.init_process_group("gloo")
    model = hf.AutoModelForCausalLM.from_pretrained(
        sys.argv[1], distributed_config=hf.DistributedConfig(tp_plan="auto")
    )
    assert model.tp_size == 2
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results(model)))
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads sometimes abort the process while the interpreter shuts down
