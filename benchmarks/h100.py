"""Compiles for an H100 with no card present, and counts what the program would launch.

It needs `jax[cuda13]`. The counts are of the common path: every branch takes its first arm, which
is the one for a false flag, and a loop of unknown length only tests its condition.
"""

import dataclasses
import math
import re

import jax
from jax.experimental import topologies

NAME = "NVIDIA H100 80GB HBM3"
# NVIDIA's figures for the H100 SXM with 80 GB, under the names that XLA gives them.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in _DEVICE.items())} }} "
    'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } '
    f'device_description_str: "{NAME}"'
)
_LAUNCHES_NOTHING = re.compile(
    r"parameter|constant|bitcast|tuple|get-tuple-element|after-all|add-dependency|opt-barrier|.*-done"
)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(.*)", re.M)


@dataclasses.dataclass
class Counts:
    kernels: int = 0
    waits: int = 0  # Times that the host needs a value from the device to go on.
    traffic: int = 0  # Bytes that kernels read and write, as if there were no cache.
    scratch: int = 0


@dataclasses.dataclass(frozen=True)
class _Instruction:
    result: str
    operation: str
    inside: str
    attributes: str

    @property
    def operands(self):
        return re.findall(r"%[\w.-]+", self.inside)

    @property
    def size(self):
        """A library call's workspace, which is in bytes of type s8, does not count."""
        arrays = re.findall(r"\b(?!s8)[a-z]+(\d*)\[([\d,]*)\]", self.result)
        entries = (math.prod(map(int, filter(None, shape.split(",")))) for _, shape in arrays)
        return sum(n * int(bits or 8) // 8 for n, (bits, _) in zip(entries, arrays, strict=True))

    def callee(self, role):
        return re.search(rf"(?:{role})=\{{?(%[\w.-]+)", self.attributes)[1]


def count_launches(function, *shapes):
    """For `function` of float32 arrays with these shapes."""
    layout = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    device_sharding = jax.sharding.make_single_device_sharding(layout.devices[0])
    args = [jax.ShapeDtypeStruct(shape, "float32", sharding=device_sharding) for shape in shapes]
    program = jax.jit(function).lower(*args).compile()
    text, counts = program.as_text(), Counts(scratch=program.memory_analysis().temp_size_in_bytes)
    bodies = {
        name: {name: _Instruction(*fields) for name, *fields in _INSTRUCTION.findall(body)}
        for name, body in re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
    }
    pending = [(re.search(r"^ENTRY (%\S+)", text, re.M)[1], 1)]
    while pending:
        name, repeats = pending.pop()
        for step in bodies[name].values():
            trips = re.search(r"known_trip_count\D+(\d+)", step.attributes)
            if step.operation in ("while", "conditional") and not trips:
                counts.waits += repeats
                roles = "condition|branch_computations|false_computation"
                pending.append((step.callee(roles), repeats))
            elif step.operation in ("while", "call"):
                pending.append(
                    (step.callee("body|to_apply"), repeats * int(trips[1] if trips else 1))
                )
            elif not _LAUNCHES_NOTHING.fullmatch(step.operation):
                counts.kernels += repeats
                counts.traffic += repeats * _count_bytes_moved(step, bodies[name], bodies)
    return counts


def _count_bytes_moved(step, siblings, bodies):
    if step.operation != "fusion":
        return step.size + sum(siblings[name].size for name in set(step.operands))
    body = bodies[step.callee("calls")]
    updates = [a for a in body.values() if a.operation == "dynamic-update-slice"]
    untouched = sum(a.size - body[a.operands[1]].size for a in updates)
    reads = {}
    for name, parameter in body.items():
        if parameter.operation == "parameter":
            # One array can arrive under several shapes.
            source = step.operands[int(parameter.inside)]
            while siblings[source].operation == "bitcast":
                source = siblings[source].operands[0]
            reads[source] = max(reads.get(source, 0), _count_bytes_read(name, body))
    return max(step.size - untouched, 0) + sum(reads.values())


def _count_bytes_read(name, body):
    """The bytes of an array that the other instructions of a kernel look at."""
    total = 0
    for user, step in body.items():
        if name not in step.operands[step.operation == "dynamic-update-slice" :]:
            continue
        if step.operation == "bitcast":
            total += _count_bytes_read(user, body)
        else:
            partly = step.operation in ("slice", "dynamic-slice", "gather")
            total += (step if partly else body[name]).size
    return min(total, body[name].size)
