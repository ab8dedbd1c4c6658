"""Times contenders on one case: each in its own process, in turns, under a time limit."""

import concurrent.futures
import dataclasses
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

JAXOLS = "jaxols"
STABLE, UNGUARDED = "fastest stable peer", "fastest normal equations"
LIMIT = "NumPy's X.T @ X"  # Not a solver: the product that none can do without.
MAX_ERROR = {"float32": 1e-3, "float64": 1e-6}  # An answer with a larger error is wrong.
_SLICE_SECONDS = 0.2  # A slice of a batch is sized to take about this long.
_PAUSE_SECONDS = 0.1  # BLAS threads spin after a call, and would slow the next contender.
_TURN_SECONDS = 0.1  # A turn repeats a short call for this long.
_SINGLE_TURN_SECONDS = 3  # A contender whose call takes longer has only one turn.


@dataclasses.dataclass(frozen=True)
class Case:
    """One piece of work.

    Attributes:
        make: Returns NumPy arrays by name. The one named `expected` is the reference answer.
        contenders: By name, `prepare(**other_arrays)`, which returns the call to time. That call
            returns an array to compare with `expected`. One of the names is `JAXOLS`.
        against: What the speed-ups are over: contenders, `STABLE` or `UNGUARDED`.
        fragile: The unguarded normal equations, which never count as `STABLE`.
        kind: Of columns, where cases of one name differ in that alone.
        sliced: Contenders that are timed on part of the batch, if all of it would take long.
        unlike: Contenders that choose a penalty by another criterion, so their answers differ.
        error: Of an answer, given `expected`. By default, the relative error in norm.
    """

    name: str
    dtype: str
    make: Callable[[], dict]
    contenders: dict[str, Callable]
    against: tuple[str, ...] = (STABLE,)
    fragile: tuple[str, ...] = ()
    kind: str = ""
    sliced: tuple[str, ...] = ()
    unlike: tuple[str, ...] = ()
    error: Callable | None = None


def prepare_jitted(function):
    """A contender that times `jit(function)` on arrays that are already on the device."""

    def prepare(**arrays):
        compiled, arrays = jax.jit(function), jax.device_put(arrays)
        return lambda: compiled(**arrays)

    return prepare


def prepare_plain(function):
    """A contender that times `function` on the NumPy arrays."""
    return lambda **arrays: lambda: function(**arrays)


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.reshape(actual, expected.shape) - expected) / np.linalg.norm(expected)


def is_accurate(result, dtype):
    return result["error"] <= MAX_ERROR[dtype]


def select_peers(case, names, label):
    """The contenders of which a speed-up takes the fastest."""
    if label not in (STABLE, UNGUARDED):
        return [name for name in names if name == label]
    peers = [name for name in names if not name.startswith(JAXOLS) and name != LIMIT]
    return [name for name in peers if (name in case.fragile) == (label == UNGUARDED)]


def load_cases(suite):
    return importlib.import_module(f"benchmarks.suites.{suite}").CASES


def _time_call(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def _slice_batch(prepare, arrays):
    """The first members of a batch: all, or enough that a call's overhead does not count."""
    total, size, previous = len(arrays["X"]), 4, np.inf
    while size < total:
        part = {key: array[:size] for key, array in arrays.items()}
        call = prepare(**part)
        # The first two calls of a process may both compile.
        seconds = min(_time_call(call)[0] for _ in range(3 if size == 4 else 2))
        # Scaling up is fair only once the time grows with the size.
        if seconds > max(_SLICE_SECONDS / 4, 2 * previous):
            return part, size / total
        size, previous = int(size * max(4, _SLICE_SECONDS / seconds)), seconds
    return arrays, 1


def _serve_requests(pipe, name):
    """The child: prepares a case when given one, and otherwise takes a turn."""
    call = shapes = None
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            if request == "turn":
                times, end = [], time.perf_counter() + _TURN_SECONDS
                while not times or time.perf_counter() < end:
                    times.append(_time_call(call)[0])
                pipe.send(statistics.median(times))
            elif request == "release":
                call = None
                pipe.send(None)
            else:
                suite, index, directory = request
                case = load_cases(suite)[index]
                jax.config.update("jax_enable_x64", case.dtype == "float64")
                arrays = {path.stem: np.load(path) for path in Path(directory).iterdir()}
                if shapes != (shapes := (suite, case.name, case.dtype)):
                    jax.clear_caches()  # Kinds of data share a program, and nothing else does.
                prepare = case.contenders[name]
                arrays, fraction = (
                    _slice_batch(prepare, arrays) if name in case.sliced else (arrays, 1)
                )
                call = prepare(**arrays)
                modules = len(sys.modules)
                first, result = _time_call(call)
                if len(sys.modules) > modules:
                    _time_call(
                        call
                    )  # An import inside a trace can make the next call compile again.
                result = jax.tree.leaves(result)[0]
                answer = np.asarray(result.cpu() if hasattr(result, "cpu") else result)
                pipe.send((first, answer, fraction))
        except Exception as error:
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}".splitlines()[0][:100]))


class WorkerPool:
    """The contenders' processes, which last from case to case.

    With `spare_cores`, they compile at the same time and take their turns without a pause.
    """

    def __init__(self, rounds, limit, spare_cores):
        self.rounds, self.limit, self.children = rounds, limit, {}
        self.spare_cores = spare_cores

    def _send_request(self, name, request):
        if name not in self.children:
            context = multiprocessing.get_context("spawn")
            pipe, other_end = context.Pipe()
            process = context.Process(target=_serve_requests, args=(other_end, name), daemon=True)
            process.start()
            other_end.close()
            self.children[name] = process, pipe
        process, pipe = self.children[name]
        # Every ratio needs the time of jaxols, so it gets a longer timeout.
        limit = self.limit * (4 if name == JAXOLS else 1)
        try:
            pipe.send(request)
            if not pipe.poll(limit):
                raise EOFError
            reply = pipe.recv()
        except EOFError, ConnectionError:
            self.children.pop(name)[0].kill()
            process.join()
            raise RuntimeError(f"crashed or ran past {limit:g} s") from None
        if isinstance(reply, RuntimeError):
            raise reply
        return reply

    def run(self, suite, index, names, arrays):
        """For each contender, its median time, their spread and its error; or why it failed."""
        case = load_cases(suite)[index]
        expected = arrays.pop("expected")
        results, turns = {}, {}
        with tempfile.TemporaryDirectory() as directory:
            for key, array in arrays.items():
                np.save(Path(directory) / key, array)
            request = suite, index, directory
            with concurrent.futures.ThreadPoolExecutor(
                len(names) if self.spare_cores else 1
            ) as pool:
                replies = {name: pool.submit(self._send_request, name, request) for name in names}
        for name, reply in replies.items():
            try:
                first, answer, fraction = reply.result()
            except RuntimeError as failure:
                results[name] = {"failure": str(failure)}
                continue
            expected = expected[: len(answer)] if fraction < 1 else expected
            error = (
                0.0
                if name == LIMIT
                else float((case.error or compute_relative_error)(answer, expected))
            )
            results[name], turns[name] = {"first": first, "error": error, "fraction": fraction}, []
        for _ in range(self.rounds):
            for name in self._select_for_turn(case, turns):
                time.sleep(0 if self.spare_cores else _PAUSE_SECONDS)
                try:
                    turns[name].append(self._send_request(name, "turn") / results[name]["fraction"])
                except RuntimeError as failure:
                    results[name] = {"failure": str(failure)}
                    del turns[name]
        for name, times in turns.items():
            self._send_request(name, "release")
            median = statistics.median(times)
            spread = statistics.median(abs(t - median) for t in times) / median
            results[name] |= {"seconds": median, "spread": spread, "turns": len(times)}
        return results

    @staticmethod
    def _select_for_turn(case, turns):
        """Return the contenders to time again. A peer 1.6 times slower than the best is not."""
        timed, retained = {name: min(times) for name, times in turns.items() if times}, {JAXOLS}
        for label in case.against:
            peers = select_peers(case, timed, label)
            retained |= {name for name in peers if timed[name] <= 1.6 * min(map(timed.get, peers))}
        retained -= {name for name, seconds in timed.items() if seconds > _SINGLE_TURN_SECONDS}
        return [name for name in turns if name in retained or name not in timed]
