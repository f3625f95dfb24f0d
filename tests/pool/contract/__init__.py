"""What every back end must do. A back end's test module imports all of it with `*`.

It must supply the fixtures `address` (None for this machine) and `make_pool`, which takes
`(factory=Toolbox, count=2, timeout=None, fresh=False)` and checks afterwards that nothing is left.
Without `fresh`, it may hand out a pool that an earlier test has used.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("calls", "failures", "owner", "pausing"))
)
