import importlib.metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name


def test_make_can_install_the_pins_on_the_oldest_python():
    lines = (Path(__file__).parents[1] / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    names = {
        canonicalize_name(pin.name) for pin in pins if not pin.marker or pin.marker.evaluate({"python_version": "3.10"})
    }
    installed = [package for package in importlib.metadata.distributions() if canonicalize_name(package.name) in names]
    assert len(installed) > 50
    too_new = [
        package.name
        for package in installed
        if "3.10.12" not in SpecifierSet(package.metadata.get("Requires-Python", ""))
    ]
    assert not too_new, 'Add to their pins: ; python_version >= "3.11"'
