"""The manual's table of hard cases and guarantees names only tests that exist."""

import re
from pathlib import Path

TESTS = Path(__file__).parent


def test_every_row_names_tests_that_exist() -> None:
    page = (TESTS.parent / "docs" / "testing.md").read_text(encoding="utf-8")
    section = page.partition("## Hard cases and guarantees\n")[2].partition("\n## ")[0]
    cells = [cell for cell in re.findall(r"^\| .* \| (.*) \|$", section, re.MULTILINE) if cell != "tests"]
    assert cells
    for entry in "<br>".join(cells).split("<br>"):
        file, *names = re.findall("`(.*?)`", entry)
        defined = re.findall(r"^def (test_\w+)\(", (TESTS / file).read_text(encoding="utf-8"), re.MULTILINE)
        assert names, entry
        assert [name for name in names if name not in defined] == [], file
