"""`sync_batch_norm=True` on subclasses of batch norm. This file is also each rank's program."""

import copy
import datetime
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from pynorm.torch import SyncBatchNorm, convert, explain, revert

from .layers import BatchNormAct, Frozen, variant
from .support import randomized


def doubled(self, x):
    return 2 * nn.BatchNorm2d.forward(self, x)


def test_each_batch_norm_that_is_left_gets_a_warning():
    left = [variant("Doubled", doubled, nn.BatchNorm2d)(6), nn.LazyBatchNorm2d(), BatchNormAct(6)]
    left[2].process_group = "its own"
    silent = [BatchNormAct(6), Frozen(6), nn.InstanceNorm2d(6, track_running_stats=True)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert(nn.Sequential(*left, *silent, nn.BatchNorm2d(6)), sync_batch_norm=True, exclude="6")
    assert [str(each.message).split(" is not synchronized")[0] for each in caught] == [
        "0 (Doubled)",
        "1 (LazyBatchNorm2d)",
        "2 (BatchNormAct)",
    ]
    assert {each.filename for each in caught} == {__file__}


def test_a_subclass_stays_synchronized_until_it_is_reverted():
    layer = SyncBatchNorm.convert_sync_batchnorm(BatchNormAct(6))
    for each in convert(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert explain(each)[0].reason.endswith(", synchronized")
        assert type(revert(each)) is BatchNormAct
        assert vars(each).keys() == vars(BatchNormAct(6)).keys()


class Tagged(torch.Tensor):
    """Takes its rank off the kernels."""


def step(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    return [y, *torch.autograd.grad(y.sin().sum(), x)]


def rank_main(rank, store):
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    x = torch.randn(5, 6, 2, 3)
    for act, first in (nn.SiLU, 2), (nn.Hardswish, 5), (nn.ReLU, 1):
        theirs, rows = randomized(BatchNormAct(6, act)), [slice(first), slice(first, None)][rank]
        layer = convert(copy.deepcopy(theirs), sync_batch_norm=True)
        assert_close(step(layer, x[rows]), [each[rows] for each in step(theirs, x)])
        found = step(layer, x[rows].as_subclass(Tagged if rank else torch.Tensor))
        assert_close(found, [each[rows] for each in step(theirs, x)])
        assert_close(layer.state_dict(), theirs.state_dict())
    if rank:
        assert_close(layer.eval()(x), theirs.eval()(x))
    for each, batch in (theirs, x), (layer, x[rows]):  # which sets the momentum to None
        torch.optim.swa_utils.update_bn([batch, 2 * batch + 1], each)
    assert_close(layer.state_dict(), theirs.state_dict())
    layer.weight = nn.Parameter(layer.weight.view(2, 3))
    with pytest.warns(UserWarning, match="this call of a BatchNormAct is not synchronized: its"):
        layer.train()(x)
    dist.destroy_process_group()


def test_two_ranks_of_a_subclass_track_one_process(tmp_path):
    command = [sys.executable, "-m", "pytorch.test_convert_sync", str(tmp_path / "store")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    rank_main(int(sys.argv[2]), sys.argv[1])
