import pytest

pytest.importorskip("jax", reason="JAX needs Python 3.11")
