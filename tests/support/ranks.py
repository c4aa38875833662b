"""Batch norm cases dealt out to ranks, and how to run a function on each rank of a group."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import pynorm
from pynorm._verify import _accuracy
from support.cases import DTYPES, Case

# The samples of each rank: even, uneven, one each, and some with none.
SHARES = [
    (5,),
    (3, 3),
    (1, 3),
    (0, 4),
    (1, 1),
    (2, 0, 5),
    (1, 1, 1),
    (2, 2, 2, 2),
    (4, 1, 0, 2),
    (0, 0, 0, 3),
]


def cases_for(shares):
    samples = sum(shares)
    image = Case("batch_norm", (samples, 6, 5, 7))
    both = [image, image.but(layout="channels_last")]
    wide = {"parameter_dtype": "float64"}
    return [
        *(case.but(dtype=dtype) for case in both for dtype in DTYPES),
        *(case.but(options={"activation": name}) for case in both for name in ("relu", "silu")),
        *(
            case.but(values=values, **wide)
            for case in both
            for values in (1e6, "outlier_first", "outlier_last", "ramp", "pm_1e30", "pm_3e38")
        ),
        *(case.but(extras=("skip",), options={"activation": "relu"}) for case in both),
        image.but(dtype="bfloat16", extras=("skip",), options={"dtype": "float32"}).varying(1),
        image.but(extras=("skip",), options={"activation": "gelu", "training": False}),
        image.but(values="pm_1e-30", options={"eps": 0.0}, **wide),
        image.but(dtype="float16", values="pm_40000", **wide),
        image.but(dtype="float64", values=1e6),
        image.but(layout="stepped", other_layout="fortran", parameters=()),
        image.but(options={"channel_axis": -1, "momentum": 1.0, "unbiased": False}),
        image.but(options={"training": False}),
        image.but(shape=(samples, 65)),
        *(
            case.but(where_axes=(0, 3), extras=("skip",), options={"activation": "silu"})
            for case in both
        ),
        image.but(shape=(samples, 1100), where_axes=(0, 1)),  # channels differ in their counts
        image.but(where_axes=(0,), values=1e6, **wide),  # some ranks have no true value
        image.but(shape=(samples, 2100, 3)),
        image.but(shape=(samples, 3, 2, 3, 4)),
        image.but(shape=(samples, 1, 200, 180), dtype="float16", values="uniform_100", **wide),
    ]


def run_share(comm, shares, case, **transfers):
    """This rank's results of a forward and a backward call."""
    _, arguments, dy, _ = case.build()
    mine = slice(sum(shares[: comm.rank]), sum(shares[: comm.rank + 1]))
    arguments |= {name: arguments[name][mine] for name in arguments.keys() & {"x", "skip", "where"}}
    arguments |= {"comm": comm, "key": str(case)}
    return _accuracy.run("sync_batch_norm", arguments, dy[mine], None, **transfers)


def verify_shares(case, results):
    """Asserts that the ranks' results add up to batch norm of the whole batch."""
    _, arguments, dy, _ = case.build()
    whole, rounding = {}, {}
    for name in results[0]:
        parts = [each[name] for each in results]
        if name in ("y", "dx", "dskip"):
            whole[name] = np.concatenate(parts)
        elif name in ("dweight", "dbias"):
            # Each share is rounded by itself, so each has the bound to itself.
            whole[name] = np.sum(parts, axis=0, dtype=np.float64).astype(parts[0].dtype)
            rounding[name] = len(parts) if parts[0].itemsize == 2 else 1
        else:
            assert len({part.tobytes() for part in parts}) == 1, f"{name} differs between ranks"
            whole[name] = parts[0]
    assert {"y", "dx", "mean", "rstd", "running_mean", "running_var"} <= whole.keys()
    assert ("dskip" in whole) == ("skip" in arguments)
    findings = _accuracy.judge("batch_norm", arguments, dy, None, whole)
    for name, (error, bound) in findings.items():
        assert error <= bound * rounding.get(name, 1), f"{name} of {case}"


def on_each(comms, function):
    """function(comm) on a thread per rank: what each returned, or the exception that it raised."""
    with ThreadPoolExecutor(len(comms)) as pool:
        futures = [pool.submit(function, comm) for comm in comms]
    return [future.exception() or future.result() for future in futures]


def results_of(comms, function):
    """As `on_each`, for a function that must not raise."""
    with ThreadPoolExecutor(len(comms)) as pool:
        return list(pool.map(function, comms))


class Layer:
    """A small layer whose input depends on the rank, and which shows whether it was updated."""

    def __init__(
        self, comm, key="bn", channels=3, upload=np.asarray, download=np.asarray, mask=None
    ):
        self.options, self.download = {"comm": comm, "key": key, "training": True}, download
        self.options["where"] = None if mask is None else upload(np.array([mask]))
        self.x = upload(np.full((2, channels), float(comm.rank)))
        self.out = upload(np.full((2, channels), 7.0))
        self.running = {
            name: upload(np.full(channels, 7.0)) for name in ("running_mean", "running_var")
        }
        self.stats = upload(np.zeros(channels)), upload(np.ones(channels))

    def forward(self):
        """The mean over all ranks."""
        _, stats = pynorm.sync_batch_norm(
            self.x, **self.options, **self.running, out=self.out, return_stats=True
        )
        return self.download(stats.mean)

    def backward(self):
        out = (self.out, None, None)
        return pynorm.sync_batch_norm_backward(self.x, self.x, self.stats, **self.options, out=out)

    def kept_running_statistics(self):
        return all((self.download(array) == 7).all() for array in self.running.values())

    def wrote_nothing(self):
        return self.kept_running_statistics() and (self.download(self.out) == 7).all()


# What the last rank does while the others run Layer(comm).forward(), and what all must be told.
DISAGREEMENTS = [
    ({"key": "other"}, "forward", "forward pass of key 'other' with 3 channels"),
    ({"channels": 2}, "forward", "forward pass of key 'bn' with 2 channels"),
    ({"channels": 0}, "forward", "forward pass of key 'bn' with 0 channels"),
    ({"channels": 5000}, "forward", "forward pass of key 'bn' with 5000 channels"),
    ({"mask": True}, "forward", "forward pass of key 'bn' with 3 channels and a `where`"),
    ({}, "backward", "backward pass of key 'bn' with 3 channels"),
]


def disagree(comm, changes, direction, **transfers):
    """Makes this rank's call of a disagreement. Returns the layer and the error, if any."""
    is_last = comm.rank == comm.size - 1
    layer = Layer(comm, **(changes if is_last else {}), **transfers)
    try:
        getattr(layer, direction if is_last else "forward")()
    except pynorm.distributed.CommunicatorError as error:
        return layer, error
    return layer, None
