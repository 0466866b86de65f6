"""The TypeScript client and the page have no import circles, even of types alone."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "client_js"
IMPORT = re.compile(r'\b(?:from |import |import\()"(\.[^"]+\.tsx?)"')


def test_no_module_imports_itself_by_any_route():
    files = [file for folder in ("src", "page") for file in (PACKAGE / folder).rglob("*.ts*")]
    imports = {
        file: [(file.parent / path).resolve() for path in IMPORT.findall(file.read_text())]
        for file in files
    }

    order = list(TopologicalSorter(imports).static_order())  # raises, and names the circle

    assert PACKAGE / "src/fold/rules.ts" in imports[PACKAGE / "src/fold/conversation.ts"]
    assert sorted(order) == sorted(files)
