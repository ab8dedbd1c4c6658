"""Plain fits that are large enough to fill a data-centre GPU. It is the default suite on one."""

import functools

from .. import fits

make_case = functools.partial(fits.make_case, gpu=True)
# The data that is quickest to make comes first, so that the rest is made while it runs.
CASES = [
    make_case((8_000_003, 8)),
    make_case((65_536, 40, 20)),
    make_case((4_000_037, 32)),
    make_case((2048, 512, 32)),
    make_case((1_000_003, 128)),
    make_case((1_000_000, 32, 4)),
    make_case((65_537, 1024)),
    make_case((256, 1000, 100)),
    make_case((500_009, 96), kind=fits.kinds.layer_normalised),
    make_case((2_000_003, 32), "float64"),
    make_case((1009, 11)),
]
