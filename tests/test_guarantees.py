import re

from tests.support.pages import ROOT


def test_every_test_that_the_guarantees_page_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    sources = [*ROOT.glob("tests/**/test_*.py"), ROOT / "relay/testing/conformance.py"]
    defined = {name for path in sources for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert named
    assert named - defined == set()
