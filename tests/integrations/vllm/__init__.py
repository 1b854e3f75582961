import pytest

pytest.register_assert_rewrite(f"{__name__}.clients", f"{__name__}.rig")
